"""Answers that follow a schema or a list, in vLLM's newer and older spellings."""

import sys

from atom_jax import LLM, GuidedDecodingRequest, SamplingParams, StructuredOutputsParams

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
llm = LLM(model, enforce_eager=True)

colours = StructuredOutputsParams(choice=[" red", " green", " blue"])
(output,) = llm.generate("Grass is", SamplingParams(temperature=0, structured_outputs=colours))
print("Choice:", output.text)

schema = {
    "type": "object",
    "properties": {"answer": {"type": "boolean"}},
    "required": ["answer"],
    "additionalProperties": False,
}
(output,) = llm.generate(
    prompt_token_ids=llm.get_tokenizer().encode("Is Paris in France? In JSON: "),
    sampling_params=SamplingParams(temperature=0, max_tokens=200),
    guided_options_request=GuidedDecodingRequest(guided_json=schema),
)
print("JSON:", output.text)
