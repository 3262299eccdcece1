"""A vLLM program whose import line is changed: completions, logprobs and chat."""

import sys

from atom_jax import LLM, SamplingParams, destroy_distributed_environment, destroy_model_parallel

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
llm = LLM(model=model, gpu_memory_utilization=0.8, enforce_eager=True)

sampling = SamplingParams(n=2, temperature=0.8, top_p=0.95, seed=0, logprobs=1)
for output in llm.generate(["Hello, my name is", "The capital of France is"], sampling):
    for sample in output.outputs:
        print(f"{output.prompt!r} -> {sample.text!r} ({sample.cumulative_logprob:.1f})")

messages = [{"role": "user", "content": "Name a river."}]
(output,) = llm.chat(messages, SamplingParams(temperature=0, max_tokens=24))
print("Answer:", output.outputs[0].text)

destroy_model_parallel()
destroy_distributed_environment()
del llm
