"""Two streams at once from the async engine."""

import asyncio
import sys

from atom_jax import AsyncEngineArgs, AsyncLLMEngine, SamplingParams

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(model=model, enforce_eager=True))


async def stream(name: str, prompt: str) -> None:
    async for output in engine.generate(prompt, SamplingParams(max_tokens=6), request_id=name):
        print(name, repr(output.text), "(done)" * output.finished)


async def main() -> None:
    await asyncio.gather(stream("a", "Rivers flow"), stream("b", "Once upon a time"))


asyncio.run(main())
engine.shutdown()
