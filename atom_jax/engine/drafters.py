"""From `speculative_config` to a proposer, with its weights on the target's devices."""

import dataclasses
import logging
import os
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from atom_jax.cache import Paged
from atom_jax.checkpoints import open_model
from atom_jax.checkpoints.drafters import drafter_method, read_drafter
from atom_jax.config import LoadOptions, ParallelOptions
from atom_jax.models import Params
from atom_jax.models.drafters import DrafterParams, place
from atom_jax.models.graph import ModelGraph, graph_of
from atom_jax.models.quantizing import cast
from atom_jax.models.sharded import placed
from atom_jax.runner.speculation import features
from atom_jax.runner.speculation.dflash import DFlashProposer
from atom_jax.runner.speculation.draft_model import DraftModel
from atom_jax.runner.speculation.eagle3 import Eagle3Proposer
from atom_jax.runner.speculation.history import NGram, UserFunction
from atom_jax.runner.speculation.proposer import Drafter
from atom_jax.speculative_config import MOST_DRAFTS, NO_LENGTH, SpeculativeConfig

logger = logging.getLogger("atom_jax")

_PROPOSERS = {"eagle3": Eagle3Proposer, "dflash": DFlashProposer, "mtp": Eagle3Proposer}


def drafter_for(
    config: SpeculativeConfig | None,
    target: Params,
    loading: LoadOptions | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    use_tqdm: bool = True,
) -> Drafter | None:
    """The drafter that `config` names. The target's weights may still be shapes.

    `loading` holds the options that the target was loaded with: a dummy target has a dummy drafter.
    `checkpoint` is where it was loaded from, which holds its MTP layer too.
    """
    if config is None:
        return None
    assert target.layout is not None
    if len(target.layout.stages) > 1:
        raise ValueError(
            "A pipeline cannot speculate. Leave out speculative_config, or use "
            "tensor_parallel_size in place of pipeline_parallel_size."
        )
    if config.synthetic_acceptance_length is not None:
        logger.warning(
            "Acceptance is forced (rejection_sample_method='synthetic'): the output is not the "
            "model's. Use this engine for timing only."
        )
    if config.method == "ngram":
        drafts = _num_drafts(config)
        return Drafter(NGram(*config.lookup_range, drafts), {}, drafts)
    if config.method == "custom":
        return _own_function(config.proposer, target, _num_drafts(config))
    loading = loading or LoadOptions()
    if config.method == "mtp" and config.model is None:
        if checkpoint is None:
            raise ValueError(
                "Params do not hold a checkpoint's MTP layer. Name the checkpoint as "
                "speculative_config's model, or pass it to LLM in place of the Params."
            )
        revision = config.revision or loading.revision
        config = dataclasses.replace(config, model=checkpoint, revision=revision)
    source = LoadOptions(
        load_format="dummy" if loading.load_format == "dummy" else "auto",
        revision=config.revision,
        download_dir=loading.download_dir,
        hf_token=loading.hf_token,
    )
    if _reads_features(config, source):
        return _feature_drafter(config, target, source)
    options = dataclasses.replace(
        source,
        dtype=str(target.dtype),
        quantization=config.quantization,
        skip_tokenizer_init=target.tokenizer is None,
        trust_remote_code=loading.trust_remote_code,
    )
    return _draft_model(config.model, target, options, _num_drafts(config), use_tqdm)


def _num_drafts(config: SpeculativeConfig, default: int | None = None) -> int:
    if (drafts := config.num_speculative_tokens or default) is None:
        raise ValueError(NO_LENGTH)
    return min(int(drafts), MOST_DRAFTS)


def _reads_features(config: SpeculativeConfig, source: LoadOptions) -> bool:
    """Whether the drafter is an EAGLE-3, DFlash or MTP one, and not a whole model."""
    if isinstance(config.model, Params | DrafterParams):
        found = config.model.config.method if isinstance(config.model, DrafterParams) else None
        if config.method not in (None, found or "draft_model"):
            raise ValueError(
                f"speculative_config's method is {config.method!r}, but its model is for "
                f"{found or 'draft_model'!r}. Leave the method out."
            )
        return found is not None
    if config.method in _PROPOSERS:
        return True
    found = drafter_method(config.model, source)
    if found and config.method:
        raise ValueError(
            f"{config.model} is for method={found!r}, not 'draft_model'. Leave it out."
        )
    return found is not None


def _feature_drafter(config: SpeculativeConfig, target: Params, source: LoadOptions) -> Drafter:
    if config.quantization:
        raise ValueError("Only a draft_model can be quantised. Leave out its quantization.")
    if isinstance(config.model, DrafterParams):
        drafter = place(config.model, target)
    else:
        method: Any = config.method
        drafter = read_drafter(config.model, target, method, source)
    drafts = _num_drafts(config, drafter.config.num_speculative_tokens)
    proposer = _PROPOSERS[drafter.config.method](drafter.config)
    return Drafter(proposer, features.weights_of(drafter), drafts)


def _own_function(given: Any, target: Params, drafts: int) -> Drafter:
    """The arrays in a `Partial` become arguments of the step, as weights are."""
    assert target.layout is not None
    function = jax.tree.map(jnp.asarray, given if isinstance(given, Partial) else Partial(given))
    function = jax.device_put(function, target.layout.sharding())
    return Drafter(UserFunction.of(function, drafts), function, drafts)


def _draft_model(
    model: Any, target: Params, options: LoadOptions, drafts: int, use_tqdm: bool
) -> Drafter:
    layout = target.layout
    assert layout is not None
    parallel = ParallelOptions()
    if layout.mesh is not None:
        parallel = dataclasses.replace(layout.options, pipeline_layers=None)
    with jax.default_device(layout.local_devices[0]):
        if isinstance(model, Params):
            if options.revision or options.quantization:
                raise ValueError(
                    "The draft model is loaded already, so revision and quantization do not "
                    "apply. Pass them to atom_jax.load."
                )
            _check_vocabulary(model, target)
            if layout.mesh is None:
                model = jax.device_put(model, layout.place)
            draft = cast(placed(model, parallel), options.dtype)
        else:
            draft, load_weights = open_model(model, options, parallel, use_tqdm)
            _check_vocabulary(draft, target)
            draft = dataclasses.replace(draft, weights=load_weights())
    return Drafter(DraftModel(_graph_of_draft(draft)), draft.weights, drafts)


def _graph_of_draft(draft: Params) -> ModelGraph:
    graph = graph_of(draft.config)
    specs = [layer.cache_spec for layer in graph.layers]
    if graph.has_layer_inputs or any(not isinstance(each, Paged | None) for each in specs):
        raise ValueError(
            "A draft model cannot have recurrent layers, shared caches or an input for each "
            f"layer, as this {draft.config.model_type} does. Choose another, or method='ngram'."
        )
    return graph


def _check_vocabulary(draft: Params, target: Params) -> None:
    """Refuse a draft model whose ids mean other tokens: it would only slow the target down."""
    if draft.tokenizer is None or target.tokenizer is None:
        return
    ours, theirs = target.tokenizer.get_vocab(), draft.tokenizer.get_vocab()
    # Related models often differ in a few special tokens.
    differing = [token for token, id_ in ours.items() if theirs.get(token) != id_]
    if len(differing) > len(ours) // 20:
        raise ValueError(
            f"The draft model has another tokenizer: {len(differing):,} of the target's "
            f"{len(ours):,} tokens differ, such as {min(differing)!r}. Choose a smaller model of "
            "the same family, or method='ngram'."
        )
