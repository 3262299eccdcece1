"""Limits that keep one request from taking the server from the others. All are quick to check."""

import json
from collections.abc import Sequence
from typing import Any

from atom_jax.config import Tokenizer
from atom_jax.engine.request_state import RequestState
from atom_jax.entrypoints.server import protocol
from atom_jax.entrypoints.server.settings import Settings
from atom_jax.entrypoints.server.transport import ApiError, Json
from atom_jax.requests import SamplingParams
from atom_jax.text.grammar import parse_schema
from atom_jax.text.prompts import TextTooLongError, check_characters, check_may_fit, check_text

MAX_STOPS, MAX_STOP_LENGTH = 64, 512
MAX_LISTED_IDS = 1 << 20  # of biases, allowed ids and stop tokens, over a request's sequences
MAX_STOP_IDS = 1024
MAX_BAD_WORDS, MAX_BAD_WORD_LENGTH = 1024, 64  # every step looks them up for each sequence
MAX_ITEMS = 1 << 18  # in any field but the prompt; as many as the largest vocabularies have
MAX_TOKENISED = 1 << 18  # tokens of a text that may pass the context, to be counted or truncated

# Roughly what these take in a reply's JSON.
_ID_BYTES = 8
_BRIEF_LOGPROB_BYTES = 32  # in a completion's `logprobs`
_FULL_LOGPROB_BYTES = 80  # in a chat's, and in `prompt_logprobs`
_LEAST_DEFAULT_CAP = 1024  # tokens; a request that would be left with fewer is refused instead

# How the names of fields that hold a schema or a grammar begin, in all three APIs.
_SCHEMA_FIELDS = (
    *("response_format", "text", "output_", "structured_outputs", "guided_"),
    *("tool", "function"),
)


def check_lengths(body: Json) -> None:
    """Refuse a body's over-long lists before validation, which takes time for every item."""
    for name, value in body.items():
        if (
            name not in ("prompt", "input")
            and isinstance(value, list | dict)
            and len(value) > MAX_ITEMS
        ):
            raise ApiError(f"{name:.100} has over {MAX_ITEMS} items. Shorten it.", name[:100])


def _deeper_than(value: Any, limit: int) -> bool:
    level = [value]
    for _ in range(limit + 1):
        nested = [item for item in level if isinstance(item, dict | list)]
        level = [x for item in nested for x in (item.values() if isinstance(item, dict) else item)]
    return bool(nested)


def check_schemas(body: Json, settings: Settings) -> None:
    room = settings.max_schema_bytes
    for name in (name for name in body if name.startswith(_SCHEMA_FIELDS)):
        value = body[name]
        room -= len(json.dumps(value))
        if room < 0:
            raise ApiError(
                f"{name} takes the schemas and tools over {settings.max_schema_bytes} bytes. "
                "Shorten them, or raise --max-schema-bytes.",
                name,
            )
        if name == "structured_outputs" and isinstance(value, dict):
            value = value.get("json")
        if name in ("structured_outputs", "guided_json") and isinstance(value, str):
            value = parse_schema(value)
        if _deeper_than(value, settings.max_schema_depth):
            raise ApiError(
                f"{name} is nested more than {settings.max_schema_depth} deep. "
                "Flatten it with $defs, or raise --max-schema-depth.",
                name,
            )


def count_sequences(prompts: int, n: int, settings: Settings) -> int:
    for what, count, limit, flag, param in [
        ("prompts", prompts, settings.max_prompts, "--max-prompts", "prompt"),
        ("sequences of a prompt", n, settings.max_n, "--max-n", "n"),
        ("sequences in all", prompts * n, settings.max_queue, "--max-queue", "n"),
    ]:
        if not 1 <= count <= limit:
            raise ApiError(f"A request takes 1 to {limit} {what} ({flag}); got {count}.", param)
    return prompts * n


def check_sampling(options: SamplingParams, prompts: int, settings: Settings) -> None:
    # A line of a batch file takes no room in a queue, so this is its only count.
    if not 1 <= prompts * options.n <= settings.max_queue:
        raise ApiError(
            f"A request takes 1 to {settings.max_queue} sequences, which is its prompts "
            f"({prompts}) times n ({options.n})."
        )
    stops, stop_ids = options.stop or (), options.stop_token_ids or ()
    if len(stops) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in stops):
        raise ApiError(f"Use at most {MAX_STOPS} stops of {MAX_STOP_LENGTH} characters.", "stop")
    if len(stop_ids) > MAX_STOP_IDS:
        raise ApiError(f"Use at most {MAX_STOP_IDS} stop_token_ids.", "stop_token_ids")
    words = options.bad_words or ()
    if len(words) > MAX_BAD_WORDS or any(len(word) > MAX_BAD_WORD_LENGTH for word in words):
        message = f"Use at most {MAX_BAD_WORDS} bad_words of {MAX_BAD_WORD_LENGTH} characters."
        raise ApiError(message, "bad_words")
    listed = len(stop_ids) + len(options.logit_bias or ()) + len(options.allowed_token_ids or ())
    if listed * options.n * prompts > MAX_LISTED_IDS:
        raise ApiError(
            f"logit_bias, allowed_token_ids and stop_token_ids list over {MAX_LISTED_IDS} ids, "
            "counted for each sequence. Send fewer prompts or sequences in one request."
        )


def check_prompt_text(tokenizer: Tokenizer, text: str, max_model_len: int, label: str) -> None:
    """Refuse a text with too many characters or tokens, without tokenising all of it at once."""
    try:
        check_characters(text, max_model_len, label)
    except TextTooLongError as refusal:
        raise ApiError(str(refusal), code="context_length_exceeded") from None
    check_text(text, label)
    # Under a long context, a text with few enough characters may still take gigabytes.
    most = max(max_model_len, MAX_TOKENISED)
    try:
        check_may_fit(tokenizer, text, most, label)
    except TextTooLongError:
        raise ApiError(
            f"{label} has over {most} tokens, and the maximum context length is {max_model_len}. "
            "Shorten it.",
            code="context_length_exceeded",
        ) from None


def _bytes_a_token(request: protocol.Sampled, state: RequestState) -> int:
    """What a generated token adds to the reply, beside its text."""
    size = _ID_BYTES if isinstance(request, protocol.OpenAI) and request.return_token_ids else 0
    if (top := state.options.logprobs) is None:
        return size
    if isinstance(request, protocol.Chat):
        return size + _FULL_LOGPROB_BYTES * (top + 1)
    return size + _BRIEF_LOGPROB_BYTES * (top + 2)  # the token is in the top ones, and beside them


def _prompt_bytes(request: protocol.Sampled, state: RequestState) -> int:
    """What the reply repeats of a prompt, or says about it."""
    length = len(state.prompt.token_ids)
    text = _ID_BYTES * length if state.prompt.text is None else len(json.dumps(state.prompt.text))
    if not isinstance(request, protocol.OpenAI):  # `/generate` always echoes
        return request.n * text
    size = _ID_BYTES * length if request.return_token_ids else 0
    if (top := state.options.prompt_logprobs) is not None and request.prompt_logprobs is not None:
        unscored = state.options.prompt_logprob_start or 0
        size += _FULL_LOGPROB_BYTES * (top + 1) * (length - unscored) + len("null,") * unscored
    if not isinstance(request, protocol.Completion):
        return size  # a chat has them once, not in each choice
    if request.echo:
        size += text + _bytes_a_token(request, state) * length
    return request.n * size


def fit_reply(
    request: protocol.Sampled,
    states: Sequence[RequestState],
    cap: int | None,
    settings: Settings,
    copies: int = 1,
) -> None:
    """Refuse a request whose reply could pass `--max-reply-bytes`.

    `cap` is the client's own `max_tokens`. Without one, the default is lowered to what fits, as it
    is to the context: a reply seldom comes near either. `copies` is how often the reply gives
    each token's logprobs.
    """
    sequences = [sequence for state in states for sequence in state.sequences]
    fixed = sum(_prompt_bytes(request, state) for state in states)
    a_step = _bytes_a_token(request, states[0]) * len(sequences) * copies
    longest = max(sequence.request.max_tokens for sequence in sequences)
    needed = fixed + a_step * (min(longest, _LEAST_DEFAULT_CAP) if cap is None else longest)
    if needed > settings.max_reply_bytes:
        raise ApiError(
            f"The reply could take {needed} bytes, over the limit of {settings.max_reply_bytes} "
            "(--max-reply-bytes). Ask for fewer prompts, sequences, tokens or logprobs at once.",
            code="reply_too_large",
        )
    if fixed + a_step * longest > settings.max_reply_bytes:
        fits = (settings.max_reply_bytes - fixed) // a_step
        for sequence in sequences:
            lowered = min(sequence.request.max_tokens, fits)
            sequence.request = sequence.request._replace(max_tokens=lowered)
