"""Driving the engine by hand."""

import sys

from atom_jax import LLMEngine, SamplingParams

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
engine = LLMEngine(model, enforce_eager=True)
engine.add_request("short", "Rivers flow", SamplingParams(max_tokens=4, ignore_eos=True))
engine.add_request("long", "Once upon a time", SamplingParams(max_tokens=200, ignore_eos=True))
while engine.has_unfinished_requests():
    for output in engine.step():
        if output.finished:
            print(output.request_id, output.outputs[0].finish_reason, repr(output.text))
            engine.abort_request("long")
