"""A program in ATOM's spelling."""

import sys

from atom_jax import LLMEngine, SamplingParams

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
with LLMEngine(model, kv_cache_block_size=16, level=0) as engine:
    sampling = SamplingParams(temperature=0, max_tokens=16, stop_strings=["\n"])
    for output in engine.generate(["1, 2, 3,", "Water boils at"], sampling):
        print(f"{output['text']!r} ended by {output['finish_reason']}")
