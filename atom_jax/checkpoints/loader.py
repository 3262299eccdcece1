"""`load`: from a Hub id or a folder to `Params`, with no conversion step."""

import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from atom_jax.checkpoints import dummy, formats, metadata, orbax, reading
from atom_jax.checkpoints.files import named_config
from atom_jax.checkpoints.kv_scales import read_kv_scales
from atom_jax.checkpoints.model import StoredModel
from atom_jax.checkpoints.tensors import WEIGHTS_FIELD, StoredTensors
from atom_jax.checkpoints.tokenizer import read_tokenizer
from atom_jax.checkpoints.unused import refuse_unused
from atom_jax.config import LoadOptions, ParallelOptions
from atom_jax.models import ModelConfig, Params, host_memory, paths, placing
from atom_jax.models.graph import Weights
from atom_jax.models.paths import Forms, Path
from atom_jax.models.quantizing import round_to
from atom_jax.progress import progress_bar
from atom_jax.sharding import Layout, Rules, make_layout
from atom_jax.startup import before_using_jax


def load(
    model: str | os.PathLike[str],
    *,
    dtype: Any = "auto",
    load_format: str = "auto",
    quantization: str | None = None,
    revision: str | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    skip_tokenizer_init: bool = False,
    hf_overrides: Mapping[str, Any] | Callable[[Any], Any] | None = None,
    trust_remote_code: bool = False,
    tokenizer_revision: str | None = None,
    download_dir: str | os.PathLike[str] | None = None,
    hf_token: str | bool | None = None,
    use_tqdm: bool = True,
    mesh: Any = None,
    rules: str | Rules | None = None,
    tensor_parallel_size: int | None = None,
    pipeline_parallel_size: int | None = None,
    data_parallel_size: int | None = None,
    context_parallel_size: int | None = None,
    pipeline_layers: Sequence[int] | None = None,
    enable_expert_parallel: bool | None = None,
) -> Params:
    """Load a Hugging Face model, or one from `save`, on to JAX's default device or on to a mesh.

    Of a multimodal checkpoint, such as Gemma 3's, only the text model is fetched and loaded. The
    arguments from `mesh` on are those of `atom_jax.shard`.

    Args:
        model: A Hub id or a folder.
        dtype: "auto" is the checkpoint's 16-bit type on a GPU, and float32 on a CPU.
        load_format: "dummy" draws random weights, and needs only a config.
        quantization: Quantises a plain checkpoint. A quantised one is found without it.
        revision: A branch, tag or commit on the Hub.
        tokenizer: A Hub id or a folder to take the tokenizer from instead.
        hf_overrides: Changes to the fields of config.json, or a function that edits the config.
        download_dir, hf_token: Where the Hub's files are kept, and the token to fetch them with.

    Example:
        params = atom_jax.load("HuggingFaceTB/SmolLM2-135M-Instruct", quantization="int8")
    """
    options = LoadOptions(
        dtype=dtype,
        load_format=load_format,
        quantization=quantization,
        revision=revision,
        tokenizer=tokenizer,
        skip_tokenizer_init=skip_tokenizer_init,
        hf_overrides=hf_overrides,
        trust_remote_code=trust_remote_code,
        tokenizer_revision=tokenizer_revision,
        download_dir=download_dir,
        hf_token=hf_token,
    )
    parallel = ParallelOptions(
        mesh=mesh,
        rules=rules,
        tensor_parallel_size=tensor_parallel_size,
        pipeline_parallel_size=pipeline_parallel_size,
        data_parallel_size=data_parallel_size,
        context_parallel_size=context_parallel_size,
        pipeline_layers=pipeline_layers,
        enable_expert_parallel=enable_expert_parallel,
    )
    shapes, load_weights = open_model(model, options, parallel, use_tqdm)
    return dataclasses.replace(shapes, weights=load_weights())


class _WeightSource(NamedTuple):
    """Where a model's weights come from: its checkpoint, or a random draw."""

    config: ModelConfig
    # From their shapes and shardings, the weights in that order, each made when it is asked for.
    read: Callable[[dict[Path, Any]], Iterable[Any]]
    stored: Forms  # of the weights that come quantised
    rounded: Forms  # of the weights that are quantised on arrival


def _weight_source(model: StoredModel, layout: Layout, dtype: Any) -> _WeightSource:
    options, config, settings = model.options, placing.fitted(model.config, layout), model.settings

    def one_by_one(make: Callable[[Path, Any], Any]) -> Any:
        return lambda wanted: itertools.starmap(make, wanted.items())

    if options.load_format == "dummy":
        # MXFP4 is drawn as codes: beside gpt-oss-120b, a GPU has no room to round a plain copy.
        forms = model.likely_forms(dtype)
        packed = {path: form for path, form in forms.items() if form.kind == "mxfp4"}
        others = {path: form for path, form in forms.items() if path not in packed}
        return _WeightSource(config, one_by_one(dummy.random_weights(config)), packed, others)
    if model.manifest:
        if options.load_format in ("safetensors", "pt"):
            raise ValueError(f"{model.root.name} is an Orbax checkpoint. Leave out load_format.")
        forms = model.saved_forms()
        scheme = None if forms else formats.scheme_for(None, options.quantization)
        read = orbax.Reader(config, model.root, model.manifest)
        return _WeightSource(config, read, forms, scheme.forms(config, dtype) if scheme else {})

    if settings or options.quantization:
        settings = settings or formats.settings_beside(model.files)
        formats.scheme_for(settings, options.quantization)  # refuses before any weight is fetched
    named_file = model.fields.get(WEIGHTS_FIELD)
    tensors = StoredTensors(model.files, model.tensor_name, options.load_format, named_file)
    if not settings and any(name.endswith(".qweight") for name in tensors.entries):
        settings = formats.settings_beside(model.files)
    scheme = formats.scheme_for(settings, options.quantization)
    config = reading.resolve_tying(config, tensors)
    config = dataclasses.replace(config, kv_scales=read_kv_scales(tensors, len(config.layers)))
    reader = reading.Reader(config, tensors, settings)
    refuse_unused(model, tensors)
    rounded = scheme.forms(config, dtype) if scheme and not settings else {}
    return _WeightSource(config, one_by_one(reader), reader.forms, rounded)


def open_model(
    model: str | os.PathLike[str], options: LoadOptions, parallel: ParallelOptions, use_tqdm: bool
) -> tuple[Params, Callable[[], Weights]]:
    """`Params` of shapes, which is enough to compile, and a function that loads the weights."""
    before_using_jax()
    if named_config(model) and options.load_format != "dummy":
        raise ValueError(
            f"{model!r} is one of the package's configs, and has no weights. Pass a Hub id, which "
            "has a slash, or load_format='dummy' for random weights."
        )
    stored = StoredModel.open(model, options)
    layout = make_layout(parallel, len(stored.config.layers), placing.extents(stored.config))
    generation = metadata.read_generation_fields(stored.files)
    optional = options.load_format == "dummy" or stored.manifest is not None
    tokenizer = read_tokenizer(stored.files, options, optional)

    dtype = stored.dtype(layout.devices[0].platform)
    source = _weight_source(stored, layout, dtype)

    def shapes_with(forms: Forms) -> Weights:
        shapes = placing.shapes(source.config, layout, dtype, forms)
        if stored.manifest and options.dtype == "auto":
            return stored.manifest.with_dtypes(shapes)
        return shapes

    shapes = shapes_with({**source.stored, **source.rounded})

    def load_weights() -> Weights:
        wanted, done = paths.by_path(shapes), {}
        as_read, device = paths.by_path(shapes_with(source.stored)), layout.devices[0]
        on_host = host_memory.kept_on_the_host(source.config, layout, device.platform)
        for path in on_host:
            cpu = jax.sharding.SingleDeviceSharding(jax.local_devices(backend="cpu")[0])
            as_read[path] = as_read[path].update(sharding=cpu)
        arriving = source.read(as_read)
        with progress_bar(
            "Loading", _bytes(shapes), show=use_tqdm, unit="B", unit_scale=True
        ) as bar:
            for path, weight in zip(wanted, arriving, strict=True):
                if form := source.rounded.get(path):
                    weight = round_to(weight, form, wanted[path])
                if path in on_host:
                    weight = host_memory.pinned_for(device, weight)
                # Waiting keeps the host from reading ahead and holding many tensors.
                done[path] = jax.block_until_ready(weight)
                bar.update(_bytes(weight))
        return paths.map_weights(lambda path, _: done[path], shapes)

    defaults = metadata.generation_defaults(generation, stored.hf_config)
    origin = {metadata.CONFIG: stored.fields, metadata.GENERATION: generation}
    return Params(shapes, source.config, defaults, tokenizer, layout, origin), load_weights


def _bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
