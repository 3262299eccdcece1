"""What a model is before any weight is read. The loader and the planner both start from it."""

import dataclasses
import os
from typing import Any

import jax.numpy as jnp

from atom_jax.checkpoints import formats, metadata, pooling, unsupported, wrapped
from atom_jax.checkpoints.files import ModelFiles
from atom_jax.checkpoints.formats.base import Settings
from atom_jax.checkpoints.manifest import Manifest, find_manifest
from atom_jax.checkpoints.overrides import apply_overrides, overrides_made_by
from atom_jax.config import LoadOptions
from atom_jax.models import ModelConfig, paths
from atom_jax.models.families import FAMILIES
from atom_jax.models.families.base import HFConfig
from atom_jax.models.graph import graph_of
from atom_jax.models.paths import Forms
from atom_jax.plugins import load_plugins

# Gemma's activations overflow float16, even where a checkpoint stores its weights in that.
_NEEDS_BFLOAT16 = "gemma2", "gemma3_text", "gemma4_text", "gemma4_unified_text"


@dataclasses.dataclass(frozen=True)
class StoredModel:
    """A checkpoint's files and config. Of a multimodal one, the fields are the text model's."""

    options: LoadOptions
    root: ModelFiles
    files: ModelFiles  # of the config and the tokenizer
    manifest: Manifest | None  # if `save` wrote it
    is_wrapped: bool  # whether its tensors may be named as inside a multimodal model
    original_fields: dict[str, Any]  # of config.json
    fields: dict[str, Any]  # the same, with the overrides
    settings: Settings | None  # its `quantization_config`
    hf_config: HFConfig
    config: ModelConfig

    @classmethod
    def open(cls, model: str | os.PathLike[str], options: LoadOptions) -> "StoredModel":
        """Read the config, and refuse a model that we cannot run. No weight is fetched."""
        load_plugins()
        root = files = ModelFiles(model, options.revision, options.hub)
        if manifest := find_manifest(root):
            files = ModelFiles(manifest.fetch(root, weights=False))
        else:
            unsupported.refuse_adapter(root)
        # A save holds the fields that custom code gave, and not that code.
        original = metadata.read_config_fields(files, options.trust_remote_code and not manifest)
        overrides = options.hf_overrides
        if callable(overrides):
            overrides = overrides_made_by(overrides, original, files.name)
        if is_wrapped := wrapped.is_wrapped(original):
            original = wrapped.text_fields(original, files.name)
            overrides = wrapped.text_overrides(overrides)
        elif is_wrapped := wrapped.is_unwrapped(original):
            original = wrapped.with_text_class(original)
        original = pooling.sentence_fields(files) | original
        fields = apply_overrides(original, overrides, files.name)
        settings = fields.pop("quantization_config", None)
        hf_config = metadata.parse_config(fields, files.name)
        # What `save` wrote is a model as we ran it, whatever its config.json once stood for.
        if not manifest:
            unsupported.refuse_other_maths(fields, files.name)
        elif overrides:
            changed = {"model_type": fields["model_type"], **overrides}
            unsupported.refuse_other_maths(changed, files.name)
        config = unsupported.find_family(fields, files.name).configure(hf_config)
        if not manifest and pooling.only_pools(fields):  # a save without it is a language model
            fields.setdefault(pooling.FIELD, {})
        config = pooling.with_pooling(config, fields, hf_config)
        if manifest:
            kv_scales = manifest.kv_scales[: len(config.layers)]
            config = dataclasses.replace(config, kv_scales=kv_scales)
        # As they are built, the layers refuse what they lack, such as an unknown activation.
        unsupported.refuse_partial_rope(graph_of(config), files.name)
        return cls(
            options=dataclasses.replace(options, hf_overrides=overrides),
            root=root,
            files=files,
            manifest=manifest,
            is_wrapped=is_wrapped,
            original_fields=original,
            fields=fields,
            settings=settings,
            hf_config=hf_config,
            config=config,
        )

    def config_without_overrides(self) -> ModelConfig | None:
        """The model that config.json itself describes, if that is one that we can run."""
        try:
            fields = apply_overrides(self.original_fields, None, self.files.name)
            family = unsupported.find_family(fields, self.files.name)
            return graph_of(family.configure(metadata.parse_config(fields, self.files.name))).config
        except (AttributeError, ValueError):
            return None

    def tensor_name(self, stored_name: str) -> str | None:
        """The family's name for a stored tensor, or `None` if it is no part of the text model."""
        name = wrapped.text_tensor_name(stored_name) if self.is_wrapped else stored_name
        return name and name.removeprefix(FAMILIES[self.config.model_type].prefix)

    def dtype(self, platform: str) -> jnp.dtype:
        """The type that the model is to compute in, on a device of that platform."""
        if self.options.dtype != "auto":
            return jnp.dtype(self.options.dtype)
        if self.manifest:
            return self.manifest.dtype
        if platform == "cpu":
            return jnp.dtype("float32")
        stored = str(self.hf_config.dtype).removeprefix("torch.")
        keeps_float16 = stored == "float16" and self.config.model_type not in _NEEDS_BFLOAT16
        return jnp.dtype("float16" if keeps_float16 else "bfloat16")

    def saved_forms(self) -> Forms:
        """The forms of the weights that `save` wrote quantised."""
        if (manifest := self.manifest) is None:
            return {}
        names = {paths.dotted(p): p for p in paths.layout_of(self.config)}
        found = {path: manifest.form(n) for n, path in names.items() if n in manifest.weights}
        forms = {path: form for path, form in found.items() if form}
        kinds, wanted = paths.kinds_in(forms), self.options.quantization
        if forms and wanted and formats.kind_named(wanted) not in kinds:
            raise ValueError(
                f"quantization={wanted!r}, but this model was saved as {', '.join(kinds)}. "
                "Leave the option out."
            )
        return forms

    def likely_forms(self, dtype: jnp.dtype) -> Forms:
        """The quantised forms as far as the config tells them, for random weights and planning."""
        scheme = formats.scheme_for(self.settings, self.options.quantization, calibrated=False)
        return self.saved_forms() or (scheme.forms(self.config, dtype) if scheme else {})
