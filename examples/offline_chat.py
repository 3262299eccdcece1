"""A chat client for a pipeline."""

import sys

import atom_jax

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
atom_jax.register_schema("verdict", {"enum": ["yes", "no"]})
with atom_jax.OfflineChat(model, tensor_parallel_size="auto") as chat:
    question = [{"role": "user", "content": "Is the Nile a river?"}]
    text, metadata, _ = chat.infer(question, max_completion_tokens=16)
    print(repr(text), metadata["completion_tokens"])
    replies = chat.batch_infer([question] * 2, json_template="verdict")
    print([text for text, _, _ in replies], replies.totals)
