"""`atom-jax batch`."""

import argparse
import json
from pathlib import Path
from typing import Any

from atom_jax.entrypoints import flags, terminal
from atom_jax.entrypoints.batch.run import run_batch
from atom_jax.entrypoints.batch.text_files import read_text
from atom_jax.entrypoints.defaults import for_one_job
from atom_jax.requests import StructuredOutputsParams
from atom_jax.text.grammar import parse_schema

_PROMPTS: flags.Table = {
    "column": (str, "holds each row's text, messages or token ids"),
    "template": (Path, "a file whose {column} names are filled from each row"),
    "chat": (bool, "send each prompt as a user's message"),
    "system": (str, "a system message; implies --chat"),
    "chat_template_kwargs": (json.loads, "the chat template's variables; implies --chat"),
    "json_schema": (str, "a file, or the schema itself, that each answer must follow"),
}
_FILES: flags.Table = {
    "prefix": (str, "put before the names of the new columns"),
    "delimiter": (str, "of a CSV file, or tab (found from the header)"),
    "encoding": (str, "of a text file (detected)"),
    "quotes": (bool, "in CSV and TSV input, whether quotes enclose cells or are only text"),
    "sheet": (str, "of a workbook (the one that has the column)"),
    "escape_formulas": (bool, "in CSV and TSV, put ' before a cell like a formula (on)"),
    "overwrite": (bool, "replace the output if it exists"),
    "restart": (bool, "discard the rows of an unfinished run"),
}
_RAY: flags.Table = {
    "ray": (bool, "share the rows among engines on Ray"),
    "ray_address": (str, "of a running cluster (RAY_ADDRESS, or else a new local one)"),
    "ray_workers": (int, "engines (as many as the cluster's GPUs hold, or 1)"),
}
_SAMPLING: flags.Table = flags.SAMPLING | {
    "max_tokens": (int, "most tokens to generate (the checkpoint's cap, or 512)"),
    "n": (int, "completions of each row; output is then a list"),
    "stop_token_ids": (flags.integers, "end at these ids, such as 2,13"),
    "include_stop_str_in_output": (bool, "keep the stop string"),
    "logit_bias": (json.loads, "JSON object from token id to bias"),
    "allowed_token_ids": (flags.integers, "draw only these ids"),
    "logprobs": (int, "add a column of logprobs, with this many alternatives"),
    "prompt_logprobs": (int, "the same for the prompt"),
    "prompt_logprob_start": (int, "score only the prompt's tokens after this position"),
    "skip_special_tokens": (bool, "leave special tokens out of the text (on)"),
    "detokenize": (bool, "output text, not token ids (on)"),
    "structured_outputs": (json.loads, 'another form of answer, such as {"choice": ["a", "b"]}'),
}
_GROUPS = {
    "prompts": _PROMPTS,
    "files": _FILES,
    "Ray": _RAY,
    "sampling": _SAMPLING,
    "engine": flags.ENGINE,
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", help=".csv, .tsv, .json, .jsonl, .parquet, .xlsx or .txt")
    parser.add_argument("--model", required=True, help="a Hub id or a folder")
    parser.add_argument(
        "--output", "-o", required=True, help=".csv, .tsv, .json, .jsonl, .parquet or .xlsx"
    )
    for title, table in _GROUPS.items():
        flags.add_flags(parser, title, table)
    parser.set_defaults(run=_batch)


def _batch(arguments: argparse.Namespace) -> int:
    if arguments.node_rank:
        return terminal.follow(arguments.model, for_one_job(flags.given(arguments, flags.ENGINE)))
    given: dict[str, Any] = {}
    for table in _GROUPS.values():
        given |= flags.given(arguments, table)
    if "template" in given:
        if not given["template"].is_file():
            raise ValueError(f"--template names a file, and {given['template']} is none.")
        given["template"] = read_text(given["template"])
    if (schema := given.get("json_schema")) is not None:
        inline = schema.lstrip().startswith("{")
        given["json_schema"] = parse_schema(schema if inline else read_text(Path(schema)))
    if "structured_outputs" in given:
        given["structured_outputs"] = StructuredOutputsParams(**given["structured_outputs"])
    summary = run_batch(arguments.input, arguments.model, output=arguments.output, **given)
    return int(0 < summary.rows == summary.failed)
