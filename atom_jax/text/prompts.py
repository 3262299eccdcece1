"""Prompts in every form that callers pass, checked and turned into token ids."""

import functools
from array import array
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any, Literal, NamedTuple

import numpy as np

from atom_jax.checks import is_integer
from atom_jax.config import Tokenizer

CHARACTERS_A_TOKEN = 32  # a text with more for each token of the context is refused unread
_SLICE_CHARACTERS = 1 << 17  # tokenising takes about 200 bytes of memory for each
_TOKENS_A_CUT = 64  # far more than cutting a text in two adds


class Prompt(NamedTuple):
    text: str | None
    token_ids: tuple[int, ...]


class Truncation(NamedTuple):
    """How many of a prompt's tokens to keep, and at which end the others are dropped."""

    tokens: int
    side: Literal["left", "right"] = "left"


class RenderedChat(NamedTuple):
    """A chat template's text, not tokenised yet. The template has written the special tokens."""

    text: str


class TextTooLongError(ValueError):
    """A text was refused before the whole of it was tokenised."""


def _as_list(values: Any) -> list[Any]:
    return values.tolist() if hasattr(values, "tolist") else list(values)


def split_prompts(prompts: Any) -> list[Any]:
    """One prompt or many, as a list. A flat list of integers is one prompt."""
    if isinstance(prompts, str | Mapping):
        return [prompts]
    unordered_or_table = isinstance(prompts, Set | bytes) or hasattr(prompts, "columns")
    if not isinstance(prompts, Iterable) or unordered_or_table:
        raise TypeError(
            "prompts must be a string, or a sequence (such as a list or one column of a table) "
            f"of strings or token lists; got {type(prompts).__name__}"
        )
    items = _as_list(prompts)
    return [items] if items and all(is_integer(item) for item in items) else items


def check_text(text: str, label: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{label} has a lone surrogate, {text[error.start]!r}, at character {error.start}. "
            "Clean it with text.encode(errors='replace').decode()."
        ) from None


def check_characters(text: str, max_model_len: int, label: str) -> None:
    if len(text) > CHARACTERS_A_TOKEN * max_model_len:
        raise TextTooLongError(
            f"{label} has {len(text)} characters, far more than the maximum context length of "
            f"{max_model_len} tokens (max_model_len) holds. Shorten it."
        )


def check_may_fit(tokenizer: Tokenizer, text: str, max_model_len: int, label: str) -> None:
    """Refuse a huge text in bounded time and memory: it is counted in slices, as far as needed."""
    check_characters(text, max_model_len, label)
    if len(text) <= 2 * _SLICE_CHARACTERS:
        return
    at_least = 0
    for start in range(0, len(text), _SLICE_CHARACTERS):
        piece = text[start : start + _SLICE_CHARACTERS]
        at_least += len(encode(tokenizer, piece, add_special_tokens=False)) - _TOKENS_A_CUT
        if at_least > max_model_len:
            raise TextTooLongError(
                f"{label} has {len(text)} characters, which pass the maximum context length of "
                f"{max_model_len} tokens (max_model_len). Shorten it."
            )


def encode(tokenizer: Tokenizer, text: str, *, add_special_tokens: bool = True) -> tuple[int, ...]:
    """A text's token ids. One that begins with BOS, as a rendered chat does, gets no second."""
    add = add_special_tokens and not (tokenizer.bos_token and text.startswith(tokenizer.bos_token))
    try:
        return tuple(tokenizer(text, add_special_tokens=add, verbose=False)["input_ids"])
    except Exception as error:  # a bare Exception, such as for a character that it has no token for
        raise ValueError(f"The tokenizer cannot encode this text: {error!s:.300}") from error


def encode_after(tokenizer: Tokenizer, text: str, earlier: str | None = None) -> tuple[int, ...]:
    """A text's tokens after `earlier`, or after a newline if the two would share a token.

    Alone, SentencePiece would take it for the start of a text and put a space before it.
    """
    plain = functools.partial(encode, tokenizer, add_special_tokens=False)
    for lead in filter(None, [earlier, "\n"]):
        start, whole = plain(lead), plain(lead + text)
        if whole[: len(start)] == start and len(whole) > len(start):
            return whole[len(start) :]
    return plain(text)


def _all_in_range(ids: list[int], limit: int) -> bool:
    """Whether every id is in `range(limit)`. `min` and `max` would take thrice as long."""
    try:
        return bool(np.frombuffer(array("I", ids), np.uintc).max() < limit)
    except OverflowError:
        return False


def parse_prompt(
    prompt: Any,
    tokenizer: "Tokenizer | None",
    vocab_size: int,
    label: str,
    max_model_len: int | None = None,
    truncation: Truncation | None = None,
) -> Prompt:
    """Check and tokenise one prompt. Errors begin with `label`, which says which one it is.

    A text that is far too long for `max_model_len` is refused without being tokenised.
    """
    text, ids = _text_or_ids(prompt, label)
    added: tuple[int, ...] = ()  # what the tokenizer puts around any text
    if ids is None:
        assert text is not None
        check_text(text, label)
        if tokenizer is None:
            raise ValueError(
                f"{label} is text, but the model has no tokenizer. Pass token ids, or load one."
            )
        part, is_plain = text, not isinstance(prompt, RenderedChat)
        if truncation is not None:  # the rest of a huge text is never tokenised
            most = CHARACTERS_A_TOKEN * truncation.tokens + _SLICE_CHARACTERS
            part = text[-most:] if truncation.side == "left" else text[:most]
            added = encode(tokenizer, "", add_special_tokens=is_plain)
        elif max_model_len is not None:
            check_may_fit(tokenizer, text, max_model_len, label)
        ids = list(encode(tokenizer, part, add_special_tokens=is_plain)) if text else []
    if truncation is not None and len(ids) > truncation.tokens:
        ids = _truncated(ids, added, truncation)
    if not ids:
        raise ValueError(f"{label} is empty. Give it at least one token, or leave it out.")
    if set(map(type, ids)) != {int}:
        for position, token in enumerate(ids):
            if type(token) is not int and not is_integer(token):
                raise TypeError(f"{label} has {token!r} at position {position}, not a token id.")
        ids = [int(token) for token in ids]
    if not _all_in_range(ids, vocab_size):
        position = next(i for i, token in enumerate(ids) if not 0 <= token < vocab_size)
        raise ValueError(
            f"{label} has token id {ids[position]} at position {position}, but the model's ids "
            f"run from 0 to {vocab_size - 1}. Use this model's tokenizer."
        )
    return Prompt(text, tuple(ids))


def _truncated(ids: list[int], added: tuple[int, ...], truncation: Truncation) -> list[int]:
    """The kept ids. As in transformers, a BOS or EOS that the tokenizer `added` stays."""
    head = [token for token, own in zip(added, ids, strict=False) if token == own]
    tail = list(added[len(head) :])
    if (room := truncation.tokens - len(added)) < 1:
        head, tail, room = [], [], truncation.tokens
    body = ids[len(head) : len(ids) - len(tail)]
    return head + (body[-room:] if truncation.side == "left" else body[:room]) + tail


def given_salt(prompt: Any, label: str) -> str | None:
    """A prompt's `cache_salt`. Cached pages are shared only where it is equal."""
    salt = prompt.get("cache_salt") if isinstance(prompt, Mapping) else None
    if salt is not None and not (isinstance(salt, str) and salt):
        raise ValueError(f"{label}: cache_salt must be text that is not empty, or be left out.")
    return salt


def in_batches(
    prompts: Iterable[Any],
    tokenizer: "Tokenizer | None",
    vocab_size: int,
    max_model_len: int,
    most: int,
    truncation: Truncation | None = None,
) -> Iterator[list[Prompt]]:
    """The prompts, parsed as they are needed, in lists of up to `most` tokens or of one prompt."""
    batch, held = list[Prompt](), 0
    for index, given in enumerate(prompts):
        label = f"Prompt {index}"
        prompt = parse_prompt(given, tokenizer, vocab_size, label, max_model_len, truncation)
        if (length := len(prompt.token_ids)) > max_model_len:
            raise ValueError(
                f"Prompt {index} has {length} tokens, more than max_model_len ({max_model_len}). "
                "Shorten it."
            )
        if batch and held + length > most:
            yield batch
            batch, held = [], 0
        batch.append(prompt)
        held += length
    if batch:
        yield batch


def parse_completion(
    given: Any,
    prompt: Prompt,
    tokenizer: "Tokenizer | None",
    vocab_size: int,
    label: str,
    max_model_len: int | None = None,
) -> tuple[int, ...]:
    """The token ids of what follows a prompt, if anything. The prompt's own never change."""
    text, ids = _text_or_ids(given, label)
    if not (text if ids is None else ids):
        return ()
    if ids is not None or tokenizer is None:
        return parse_prompt(given, tokenizer, vocab_size, label).token_ids
    assert text is not None
    check_text(text, label)
    if max_model_len is not None:
        check_may_fit(tokenizer, text, max_model_len, label)
    return encode_after(tokenizer, text, prompt.text)


def _text_or_ids(prompt: Any, label: str) -> tuple[str | None, list[Any] | None]:
    text = None
    if isinstance(prompt, Prompt):
        return prompt.text, list(prompt.token_ids)
    if isinstance(prompt, RenderedChat):
        return prompt.text, None
    if isinstance(prompt, Mapping):
        # vLLM's programs pass keys such as multi_modal_data with nothing in them.
        stated = {key: value for key, value in prompt.items() if value is not None}
        keys = {key for key, value in stated.items() if not isinstance(value, Mapping) or value}
        if not prompt or not keys <= {"prompt", "prompt_token_ids", "cache_salt"}:
            raise ValueError(
                f"{label} has the keys {list(prompt)}; use 'prompt' or 'prompt_token_ids', and "
                "perhaps 'cache_salt'. Messages go to chat(), and only text is read."
            )
        prompt = stated
        text = prompt.get("prompt")
        prompt = prompt.get("prompt_token_ids", text)
    if isinstance(prompt, str):
        return prompt, None
    if not isinstance(prompt, Iterable) or isinstance(prompt, bytes | Set):
        raise TypeError(
            f"{label} is {prompt!r:.60}, not a string or a list of token ids. "
            "Fill in or drop missing values."
        )
    return text, _as_list(prompt)
