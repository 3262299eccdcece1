"""Writes the expected values beside this file, with transformers and PyTorch.

PYTHONPATH=tests python tests/reference/make_expected.py
"""

import copy
import json

import numpy as np
import tiny
import torch
import transformers

_SHARED = (
    "The history of computing is longer than the history of computing hardware, and includes "
    "methods intended for pen and paper or for chalk and slate, with or without the aid of tables. "
)
PROMPTS = [
    "The capital of France is",
    _SHARED + "The first",
    _SHARED + "In the nineteenth century, Charles Babbage",
    "def fibonacci(n):\n",
]
COPYING = f"Text: {_SHARED}\nThe same text again: The history of"
NEW_TOKENS = 20


def published_parameters(model):
    """The model's parameters and saved buffers, under the names that its checkpoints have."""
    head = "embed_out" if model.config.model_type == "gpt_neox" else "lm_head"
    buffers = [each for each in model.named_buffers() if each[0] in model.state_dict()]
    buffers = [each for each in buffers if each[1].is_floating_point()]  # the rest are constants
    saved = [*model.named_parameters(), *buffers]
    return [(name.replace("lm_head", head), value) for name, value in saved]


def tiny_model(name):
    config = transformers.AutoConfig.for_model(**copy.deepcopy(tiny.CONFIGS[name]))
    # In some releases, Falcon's eager attention adds ALiBi twice.
    attention = "sdpa" if "alibi" in name else "eager"
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    for tensor, parameter in published_parameters(model):
        parameter.data = torch.from_numpy(tiny.seeded_tensor(tensor, tuple(parameter.shape)))
    return model.eval()


@torch.no_grad()
def tiny_logits(name):
    ids, positions = tiny.prompt_of(name)
    return tiny_model(name)(torch.tensor([ids])).logits[0, positions].numpy()


@torch.no_grad()
def greedy(model, ids, **options):
    tokens = model.generate(
        torch.tensor([ids]),
        attention_mask=torch.ones(1, len(ids), dtype=torch.long),
        do_sample=False,
        max_new_tokens=NEW_TOKENS,
        eos_token_id=None,
        pad_token_id=0,
        **options,
    )
    return tokens[0, len(ids) :].tolist()


def real(name, prompts=PROMPTS):
    # Pythia's logits are so large that float32's own rounding is more than the tests allow.
    dtype = torch.float64 if name == tiny.PYTHIA else torch.float32
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    cases = []
    for prompt in prompts:
        ids = tokenizer.encode(prompt)
        tokens = greedy(model, ids)
        with torch.no_grad():
            logits = model(torch.tensor([ids + tokens])).logits[0, len(ids) - 1 : -1]
        logprobs = logits.log_softmax(-1)[range(NEW_TOKENS), tokens].tolist()
        case = {"prompt": prompt, "prompt_ids": ids, "tokens": tokens}
        cases.append(case | {"text": tokenizer.decode(tokens), "logprobs": logprobs})
    return cases


def real_facts():
    facts = {name: real(name) for name in (tiny.SMOLLM, tiny.GPT2, tiny.PYTHIA, tiny.SMOLLM_360M)}
    return facts | {"copying": real(tiny.SMOLLM, [COPYING])}


def tiny_facts():
    models = {name: tiny_model(name) for name in tiny.CONFIGS}
    return {
        "tensors": {
            name: {
                tensor: list(parameter.shape) for tensor, parameter in published_parameters(model)
            }
            for name, model in models.items()
        },
        "greedy": {
            name: greedy(model, tiny.prompt_of(name)[0][:70]) for name, model in models.items()
        },
    }


if __name__ == "__main__":
    made_with = {"transformers": transformers.__version__, "torch": torch.__version__}
    for file, facts in (
        ("tiny.json", tiny_facts()),
        ("real.json", real_facts()),
    ):
        (tiny.REFERENCE / file).write_text(json.dumps(made_with | facts) + "\n")
    np.savez(
        tiny.REFERENCE / "tiny_logits.npz", **{name: tiny_logits(name) for name in tiny.CONFIGS}
    )
