"""Logprobs in the three shapes that replies give them."""

from collections.abc import Sequence

from atom_jax.entrypoints.server.transport import Json
from atom_jax.outputs import Logprob
from atom_jax.text.detokenizer import Decoder, Detokenizer

Entry = dict[int, Logprob]

_UNLIKELY = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def _finite(found: Logprob) -> float:
    return found.logprob if found.logprob > _UNLIKELY else _UNLIKELY


def _name(token: int, found: Logprob, decoder: Decoder | None) -> str:
    """Parts of characters are spelled out as OpenAI does, or they would share one name."""
    if decoder is None or not found.decoded_token:
        return f"token_id:{token}"
    if "\ufffd" not in found.decoded_token:
        return found.decoded_token
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in decoder.bytes_of(token))


def _ranked(entry: Entry) -> list[tuple[int, Logprob]]:
    return sorted(entry.items(), key=lambda item: item[1].rank)


def offsets(tokens: Sequence[int], text: Detokenizer | None, start: int = 0) -> list[int]:
    """Add tokens to `text`, and return where each begins.

    All the parts of one character begin where it does.
    """
    found = []
    for token in tokens:
        found.append(start + (len(text.text) if text else 0))
        if text:
            text.push(token, may_stop=False)
    return found


def for_completions(
    tokens: Sequence[int],
    entries: Sequence[Entry | None],
    offsets: list[int],
    decoder: Decoder | None,
) -> Json:
    """An entry of `None` is a prompt's token that was not scored, as the first never is."""
    names, values, tops = [], list[float | None](), list[dict[str, float] | None]()
    for token, entry in zip(tokens, entries, strict=True):
        text = decoder.text_of([token]) if decoder and not entry else None
        found = entry[token] if entry else Logprob(0, 0, text)
        names.append(_name(token, found, decoder))
        values.append(_finite(found) if entry else None)
        top: dict[str, float] = {}
        for other, its in _ranked(entry or {}):
            top.setdefault(_name(other, its, decoder), _finite(its))  # of equal names, the likelier
        tops.append(top or None)
    return {"tokens": names, "token_logprobs": values, "top_logprobs": tops, "text_offset": offsets}


def for_chat(
    tokens: Sequence[int], entries: Sequence[Entry], top: int, decoder: Decoder, as_ids: bool
) -> list[Json]:
    """`top` is how many alternatives each token gets, and -1 is all."""
    count = None if top == -1 else top

    def describe(token: int, found: Logprob) -> Json:
        name, raw = _name(token, found, None if as_ids else decoder), list(decoder.bytes_of(token))
        return {"token": name, "logprob": _finite(found), "bytes": raw}

    return [
        describe(token, entry[token])
        | {"top_logprobs": [describe(*item) for item in _ranked(entry)[:count]]}
        for token, entry in zip(tokens, entries, strict=True)
    ]


def by_id(entries: Sequence[Entry | None]) -> list[Json | None]:
    """vLLM's `prompt_logprobs`."""

    def describe(found: Logprob) -> Json:
        return {"logprob": _finite(found), "rank": found.rank, "decoded_token": found.decoded_token}

    return [{str(t): describe(x) for t, x in entry.items()} if entry else None for entry in entries]
