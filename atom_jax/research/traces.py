"""Request traces, in the layouts of the public ones from Azure and Mooncake."""

import csv
import datetime
import functools
import gzip
import io
import itertools
import json
import math
import numbers
import os
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from atom_jax.checks import check_counts, is_integer

BLOCK_TOKENS = 512  # that one of Mooncake's hash ids stands for

_AZURE = "TIMESTAMP", "ContextTokens", "GeneratedTokens"
_MOONCAKE = "timestamp", "input_length", "output_length"
_LAYOUTS = (
    f"A trace is a CSV file with the columns {', '.join(_AZURE)} (Azure's), or JSON Lines with "
    f"{', '.join(_MOONCAKE)} and hash_ids (Mooncake's)."
)
_HEADER_LINES = 10  # a title may stand above the header


class TraceRequest(NamedTuple):
    """One request of a trace for `simulate`.

    Attributes:
        arrival: When it arrives, in seconds.
        prompt: Its length, or its token ids.
        output_tokens: How many tokens it generates.
        priority: Under the policy "priority", lower is sooner.
        blocks: With a length, an id for each 512 tokens. Equal leading ids mean a shared prefix.

    Example:
        trace = [TraceRequest(arrival=i / 10, prompt=500, output_tokens=100) for i in range(50)]
    """

    arrival: float
    prompt: int | Sequence[int]
    output_tokens: int
    priority: int = 0
    blocks: Sequence[int] = ()

    @property
    def prompt_tokens(self) -> int:
        return len(self.prompt) if isinstance(self.prompt, Sized) else int(self.prompt)


def checked(given: Any) -> TraceRequest:
    """Make a checked `TraceRequest` from one, or from a tuple or a dict of its fields."""
    request = TraceRequest(**given) if isinstance(given, Mapping) else TraceRequest(*given)
    arrival, prompt, output_tokens, priority, blocks = request
    if not isinstance(arrival, numbers.Real) or not math.isfinite(arrival):
        raise ValueError(f"the arrival must be a number of seconds; got {arrival!r:.60}")
    ids = np.asarray(prompt)
    if ids.size and (ids.dtype.kind not in "iu" or ids.ndim > 1 or ids.max() >= 2**31):
        raise ValueError(f"the prompt must be a length or token ids; got {prompt!r:.60}")
    if not is_integer(output_tokens) or min(output_tokens, request.prompt_tokens) < 0:
        raise ValueError(
            f"lengths must be whole and not negative; got {request.prompt_tokens} and "
            f"{output_tokens!r:.60}"
        )
    if not is_integer(priority):
        raise ValueError(f"the priority must be an integer; got {priority!r:.60}")
    if not isinstance(blocks, list | tuple) or not all(map(is_integer, blocks)):
        raise ValueError(f"the blocks (hash_ids) must be a list of integers; got {blocks!r:.60}")
    length = request.prompt_tokens
    if blocks and not (is_integer(prompt) and 0 <= len(blocks) - length // BLOCK_TOKENS <= 1):
        raise ValueError(
            f"{len(blocks)} blocks (hash_ids) of {BLOCK_TOKENS} tokens do not describe a prompt "
            f"whose length is {length}"
        )
    return request


def read_trace(path: str | os.PathLike[str], limit: int | None = None) -> list[TraceRequest]:
    """Read a trace for `simulate`. Its earliest request arrives at 0.

    Args:
        path: CSV or JSON Lines, which may be gzipped. See docs/simulation.md#traces.
        limit: Read only this many requests, from the file's start.

    Example:
        trace = read_trace("conversations.csv", limit=1000)
    """
    check_counts(limit=limit)
    path, requests = Path(path), []
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as raw:
        try:
            lines = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]), "replace")
            for number, parse in itertools.islice(_records(lines), limit):
                try:
                    requests.append(checked(parse()))
                except KeyError as error:
                    raise ValueError(f"{path}, line {number} has no {error}. {_LAYOUTS}") from None
                except (ValueError, TypeError) as error:
                    raise ValueError(f"{path}, line {number}: {error}.") from None
        except (EOFError, gzip.BadGzipFile, csv.Error) as error:
            raise ValueError(f"{path} is damaged ({error}). Download it again.") from None
    if not requests:
        raise ValueError(f"{path} holds no request. {_LAYOUTS}")
    first = min(request.arrival for request in requests)
    return [request._replace(arrival=round(request.arrival - first, 6)) for request in requests]


def _key(name: str) -> str:
    return name.strip().lower().replace(" ", "")


def _records(lines: Iterator[str]) -> Iterator[tuple[int, Callable[[], TraceRequest]]]:
    """Each line's number, and how to parse it."""
    numbered = ((number, line) for number, line in enumerate(lines, 1) if line.strip(' \t\n,;"'))
    for number, line in itertools.islice(numbered, _HEADER_LINES):
        if line.lstrip().startswith("{"):
            for at, text in itertools.chain([(number, line)], numbered):
                yield at, functools.partial(_from_mooncake, text)
            return
        for delimiter in ",;\t|":
            header = list(map(_key, next(csv.reader([line], delimiter=delimiter))))
            if set(map(_key, _AZURE)) <= set(header):
                for at, text in numbered:
                    cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
                    yield at, functools.partial(_from_azure, header, cells)
                return


def _whole(value: Any, name: str) -> int:
    """A spreadsheet or pandas may have written 12 as 12.0. But 1.200 may be 1,200."""
    try:
        return int(str(value).strip().removesuffix(".0"))
    except ValueError:
        raise ValueError(
            f"{name} must be a whole number in plain digits; got {value!r:.60}"
        ) from None


def _from_azure(header: list[str], cells: list[str]) -> TraceRequest:
    if any(cell.strip() for cell in cells[len(header) :]):
        raise ValueError(f"it has {len(cells)} cells, but the header has {len(header)}")
    row = dict(itertools.zip_longest(header, cells, fillvalue=""))
    try:
        moment = datetime.datetime.fromisoformat(row["timestamp"].strip())
    except ValueError:
        raise ValueError(
            f"TIMESTAMP must be like 2023-11-16 18:17:03.979; got {row['timestamp']!r:.60}"
        ) from None
    arrival = moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()
    prompt, output = (_whole(row[_key(name)], name) for name in _AZURE[1:])
    return TraceRequest(arrival, prompt, output, _whole(row.get("priority") or 0, "priority"))


def _from_mooncake(line: str) -> TraceRequest:
    try:
        row = {_key(name): value for name, value in json.loads(line).items()}
    except (ValueError, AttributeError):
        raise ValueError(f"it must be one JSON object; got {line.strip()!r:.60}") from None
    prompt, output = (_whole(row[name], name) for name in _MOONCAKE[1:])
    if not isinstance(row["timestamp"], int | float):
        raise ValueError(
            f"timestamp must be a number of milliseconds; got {row['timestamp']!r:.60}"
        )
    priority = _whole(row.get("priority") or 0, "priority")
    return TraceRequest(
        row["timestamp"] / 1000, prompt, output, priority, row.get("hash_ids") or ()
    )
