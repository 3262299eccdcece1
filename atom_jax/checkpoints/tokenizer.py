"""A checkpoint's tokenizer and chat templates, read with transformers."""

import codecs
import functools
import json
import tempfile
from pathlib import Path
from typing import Any

from atom_jax.checkpoints.errors import CheckpointError
from atom_jax.checkpoints.files import ModelFiles, read_json
from atom_jax.checkpoints.metadata import import_transformers
from atom_jax.config import LoadOptions

_VOCABULARY_FILES = "tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json"
_OPTIONAL_FILES = (
    "config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
)
_NAMED_TEMPLATES = "additional_chat_templates"
_BYTE_ORDER_MARKS = codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE


def read_tokenizer(files: ModelFiles, options: LoadOptions, optional: bool) -> Any:
    """The tokenizer that `options` ask for. An `optional` one is `None` if the model has none."""
    if options.skip_tokenizer_init:
        return None
    if options.tokenizer is not None or options.tokenizer_revision is not None:
        source = files.name if options.tokenizer is None else options.tokenizer
        files = ModelFiles(source, options.tokenizer_revision, options.hub)
    found = _fetch(files)
    # Given no vocabulary, transformers would build an empty tokenizer without a word.
    if found.keys().isdisjoint(_VOCABULARY_FILES):
        if optional and options.tokenizer is None:
            return None
        raise files.lacks(
            "tokenizer.json",
            "Name another source with tokenizer=, or pass skip_tokenizer_init=True and use "
            "token ids.",
        )
    try:
        tokenizer = _load(files, found, options.trust_remote_code)
    except Exception as error:  # the Rust parser raises a bare Exception
        raise CheckpointError(
            f"The tokenizer of {files.name} did not load ({error}). Check its files and "
            "config.json, or name another source with tokenizer=."
        ) from error
    # A multimodal checkpoint may keep its template for the processor alone.
    if not tokenizer.chat_template and (path := found.get("chat_template.json")):
        tokenizer.chat_template = read_json(path).get("chat_template")
    return tokenizer


def _fetch(files: ModelFiles) -> dict[str, Path]:
    """The tokenizer's files by name. transformers would take a failed download for no file."""
    found = {name: path for name in _OPTIONAL_FILES if (path := files.find(name))}
    for name in files.names_in(_NAMED_TEMPLATES):
        if name.endswith(".jinja"):
            found[name] = files.require(name)
    # The vocabulary comes last, so that a cache which has it has the rest too.
    for name in _VOCABULARY_FILES:
        if path := files.find(name):
            return found | {name: path}
    return found


def _load(files: ModelFiles, found: dict[str, Path], trust_remote_code: bool) -> Any:
    transformers = import_transformers()
    load = transformers.AutoTokenizer.from_pretrained
    config = read_json(found["config.json"]) if "config.json" in found else {}
    if config.get("model_type") not in transformers.CONFIG_MAPPING and "auto_map" not in config:
        # A user's own architecture: transformers would warn that it cannot read its config.
        blank = transformers.PreTrainedConfig(tokenizer_class=config.get("tokenizer_class"))
        load = functools.partial(load, config=blank)
    if not any(map(_has_byte_order_mark, found.values())):
        return load(files.name, trust_remote_code=trust_remote_code, **files.keywords)
    # transformers fails on a mark in JSON, and would put a template's mark into every prompt.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, _NAMED_TEMPLATES).mkdir()
        for name, path in found.items():
            content = path.read_bytes()
            if _has_byte_order_mark(path):
                content = content.decode(json.detect_encoding(content)).encode()
            Path(folder, name).write_bytes(content)
        tokenizer = load(folder, trust_remote_code=trust_remote_code)
    tokenizer.name_or_path = files.name
    return tokenizer


def _has_byte_order_mark(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(3).startswith(_BYTE_ORDER_MARKS)
