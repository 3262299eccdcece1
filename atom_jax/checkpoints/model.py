"""What a model is before any weight is read. The loader and the planner both start from it."""

import dataclasses
import os
from typing import Any

import jax.numpy as jnp

from atom_jax.checkpoints import formats, metadata, unsupported
from atom_jax.checkpoints.files import ModelFiles
from atom_jax.checkpoints.formats.base import Settings
from atom_jax.checkpoints.manifest import Manifest, find_manifest
from atom_jax.checkpoints.overrides import apply_overrides
from atom_jax.config import LoadOptions
from atom_jax.models import ModelConfig, paths
from atom_jax.models.families import FAMILIES
from atom_jax.models.paths import Forms


@dataclasses.dataclass(frozen=True)
class StoredModel:
    options: LoadOptions
    root: ModelFiles
    files: ModelFiles  # of the config and the tokenizer
    manifest: Manifest | None  # if `save` wrote it
    original_fields: dict[str, Any]  # of config.json
    fields: dict[str, Any]  # the same, with the overrides
    settings: Settings | None  # its `quantization_config`
    hf_config: Any
    config: ModelConfig

    @classmethod
    def open(cls, model: str | os.PathLike[str], options: LoadOptions) -> "StoredModel":
        root = files = ModelFiles(model, options.revision)
        if manifest := find_manifest(root):
            files = ModelFiles(manifest.fetch(root, weights=False))
        else:
            unsupported.refuse_adapter(root)
        # A save holds the fields that custom code gave, and not that code.
        original = metadata.read_config_fields(files, options.trust_remote_code and not manifest)
        fields = apply_overrides(original, options.hf_overrides, files.name)
        settings = fields.pop("quantization_config", None)
        hf_config = metadata.parse_config(fields, files.name)
        # What `save` wrote is a model as we ran it, whatever its config.json once stood for.
        if not manifest:
            unsupported.refuse_other_maths(fields, files.name)
        elif options.hf_overrides:
            changed = {"model_type": fields["model_type"], **options.hf_overrides}
            unsupported.refuse_other_maths(changed, files.name)
        config = FAMILIES[hf_config.model_type].configure(hf_config)
        if manifest:
            kv_scales = manifest.kv_scales[: len(config.layers)]
            config = dataclasses.replace(config, kv_scales=kv_scales)
        return cls(options, root, files, manifest, original, fields, settings, hf_config, config)

    def config_without_overrides(self) -> ModelConfig | None:
        """The model that config.json itself describes, if that is one that we can run."""
        try:
            fields = apply_overrides(self.original_fields, None, self.files.name)
            hf_config = metadata.parse_config(fields, self.files.name)
            return FAMILIES[hf_config.model_type].configure(hf_config)
        except (AttributeError, ValueError):
            return None

    def dtype(self, platform: str) -> jnp.dtype:
        if self.options.dtype != "auto":
            return jnp.dtype(self.options.dtype)
        if self.manifest:
            return self.manifest.dtype
        if platform == "cpu":
            return jnp.dtype("float32")
        stored = str(self.hf_config.dtype).removeprefix("torch.")
        return jnp.dtype("float16" if stored == "float16" else "bfloat16")

    def saved_forms(self) -> Forms:
        """Of the weights that `save` wrote quantised."""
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

    def likely_forms(self, dtype: Any) -> Forms:
        """As far as the config tells: for random weights, and for planning."""
        scheme = formats.scheme_for(self.settings, self.options.quantization, calibrated=False)
        return self.saved_forms() or (scheme.forms(self.config, dtype) if scheme else {})
