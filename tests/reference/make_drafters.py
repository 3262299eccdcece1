"""Writes the expected values in drafters/, with the code of each method's makers.

PYTHONPATH=tests:EAGLE:dflash:speculators/src python tests/reference/make_drafters.py

Those are checkouts of SafeAILab/EAGLE (cb7e084), z-lab/dflash (44947fb) and
vllm-project/speculators (c05b95b). Logits are `[anchors, drafts, draft_vocab]`.
"""

import json

import numpy as np
import tiny
import tiny_drafters
import torch
import transformers
from dflash.model import DFlashDraftModel, extract_context_feature
from eagle.model import cnets, configs
from speculators.models import dflash, eagle3
from tiny_drafters import ANCHORS, DRAFT_VOCAB, LAYERS, PASSES, TOKENS

SIZES = {key: value for key, value in tiny_drafters.TARGET.items() if key != "model_type"}
IDS = torch.tensor(TOKENS)[None]
MASK_ID = 300


def seeded(model, leave_out=()):
    """Give the model its seeded tensors. Returns the shapes of those that it would save."""
    state = {name: value for name, value in model.state_dict().items() if name not in leave_out}
    for name, value in state.items():
        value.copy_(torch.from_numpy(tiny_drafters.tensor(name, tuple(value.shape))))
    model.eval()
    return {name: list(value.shape) for name, value in state.items()}


def eagle(target, states):
    """Chains of passes, as EAGLE's own generation makes them with one branch."""
    config = SIZES | {"num_hidden_layers": 1, "draft_vocab_size": DRAFT_VOCAB, "rope_theta": 500.0}
    config |= {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "rms_norm_eps": 1e-5}
    parsed = configs.EConfig(**config)
    parsed.rope_scaling, parsed.rope_theta = None, config["rope_theta"]  # as in transformers 4
    model = cnets.Model(parsed)
    shapes = seeded(model, leave_out=["embed_tokens.weight"])
    model.embed_tokens = target.model.embed_tokens
    features = torch.cat([states[layer] for layer in (2, LAYERS // 2, LAYERS - 3)], -1)
    logits = []
    for anchor in ANCHORS:
        hidden, cache = model(features[:, :anchor], IDS[:, 1 : anchor + 1], use_cache=True)
        for token in range(anchor + 1, anchor + 1 + PASSES):
            logits.append(model.lm_head(model.norm(hidden[0, -1])))
            following = IDS[:, token : token + 1]
            hidden, cache = model(hidden[:, -1:], following, past_key_values=cache, use_cache=True)
    return config, shapes, torch.stack(logits)


def z_lab(target, states):
    config = SIZES | {"num_hidden_layers": 2, "head_dim": 16, "model_type": "qwen3"}
    config |= {"architectures": ["DFlashDraftModel"], "block_size": PASSES + 1}
    config |= {"num_target_layers": LAYERS, "dflash_config": {"mask_token_id": MASK_ID}}
    model = DFlashDraftModel(transformers.Qwen3Config(**config))
    shapes = seeded(model)
    features, logits = extract_context_feature(states, model.target_layer_ids), []
    for anchor in ANCHORS:
        block = torch.tensor([[TOKENS[anchor]] + [MASK_ID] * PASSES])
        hidden = model(
            target_hidden=features[:, :anchor],
            noise_embedding=target.model.embed_tokens(block),
            position_ids=torch.arange(anchor + PASSES + 1)[None],
            is_causal=False,
        )
        logits.append(target.lm_head(hidden[0, 1:]))
    return config, shapes, torch.stack(logits)


def speculators_model(model_class, layer_config, **fields):
    layer_config._attn_implementation = "sdpa"
    config = model_class.config_class(
        transformer_layer_config=layer_config, draft_vocab_size=DRAFT_VOCAB, **fields
    )
    model = model_class(config)
    shapes = seeded(model, leave_out=model._keys_to_ignore_on_save)
    return model, json.loads(config.to_json_string()), shapes


def speculators_eagle(_target, states, **switches):
    layers, found = [1, 3, 7], []
    layer_config = transformers.LlamaConfig(**SIZES | {"num_hidden_layers": 1})
    model, config, shapes = speculators_model(
        eagle3.Eagle3DraftModel, layer_config, eagle_aux_hidden_state_layer_ids=layers, **switches
    )
    model.lm_head.register_forward_hook(lambda _module, _inputs, out: found.append(out[0]))
    features = torch.cat([states[layer] for layer in layers], -1)
    model(features[:, :-1], IDS[:, 1:], torch.zeros_like(IDS[:, 1:]), ttt_steps=PASSES)
    return config, shapes, torch.stack(found, 1)[[anchor - 1 for anchor in ANCHORS]]


def speculators_dflash(_target, states, **switches):
    layers, kinds = [2, 5], ["sliding_attention", "full_attention"]
    layer_config = transformers.Qwen3Config(
        **SIZES | {"num_hidden_layers": 2, "head_dim": 16},
        **{"layer_types": kinds, "sliding_window": 6, "use_sliding_window": True},
    )
    fields = {"aux_hidden_state_layer_ids": layers, "mask_token_id": MASK_ID}
    model, config, shapes = speculators_model(
        dflash.DFlashDraftModel, layer_config, block_size=PASSES + 1, **fields, **switches
    )
    features, is_anchor = torch.cat([states[layer] for layer in layers], -1), torch.zeros_like(IDS)
    is_anchor[0, ANCHORS] = 1
    _, logits, *_, places = model._backbone_forward(
        features, IDS, is_anchor, states[-1], torch.zeros_like(IDS), max_anchors=len(ANCHORS)
    )
    order = places[:: PASSES + 1].argsort()
    return config, shapes, logits.reshape(len(ANCHORS), PASSES + 1, -1)[order, 1:]


@torch.no_grad()
def main():
    target = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)).eval()
    target.load_state_dict(
        {name: torch.from_numpy(value) for name, value in tiny_drafters.target_tensors().items()}
    )
    given = target, target(IDS, output_hidden_states=True).hidden_states
    norms = {"norm_before_residual": True, "norm_before_fc": True, "norm_output": True}
    made = {
        "eagle3": eagle(*given),
        "eagle3-speculators": speculators_eagle(*given, **norms),
        "eagle3-speculators-fc-norm": speculators_eagle(*given, fc_norm=True),
        "dflash": z_lab(*given),
        "dflash-speculators": speculators_dflash(*given),
        "dflash-speculators-not-causal": speculators_dflash(*given, sliding_window_non_causal=True),
    }
    cases = {name: {"config": each[0], "tensors": each[1]} for name, each in made.items()}
    lines = (f"{json.dumps(name)}: {json.dumps(case)}" for name, case in cases.items())
    (tiny_drafters.FOLDER / "cases.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    logits = {name: each[2].reshape(len(ANCHORS), PASSES, -1) for name, each in made.items()}
    assert all(each.shape[-1] in (DRAFT_VOCAB, tiny.VOCAB) for each in logits.values())
    np.savez_compressed(tiny_drafters.FOLDER / "logits.npz", **logits)


if __name__ == "__main__":
    main()
