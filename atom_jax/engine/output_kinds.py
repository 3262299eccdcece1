"""`output_kind`: which of a request's results its reader gets, and how much of each."""

import dataclasses

from atom_jax.outputs import CompletionOutput, RequestOutput
from atom_jax.requests import RequestOutputKind


class Reader:
    """Turns one request's cumulative results into those of the kind that it asked for."""

    def __init__(self, kind: RequestOutputKind | None) -> None:
        self._kind = kind
        self._seen: dict[int, CompletionOutput] = {}  # by index
        self._has_prompt_logprobs = False

    def read(self, output: RequestOutput) -> RequestOutput | None:
        if self._kind is RequestOutputKind.DELTA:
            return self._delta(output)
        is_withheld = self._kind is RequestOutputKind.FINAL_ONLY and not output.finished
        return None if is_withheld else output

    def _delta(self, output: RequestOutput) -> RequestOutput | None:
        """The completions that changed, each with only what is new."""
        news = [new for whole in output.outputs if (new := self._new_part(whole))]
        if not news:
            return None
        scored = None if self._has_prompt_logprobs else output.prompt_logprobs
        if (
            scored is not None
            and len(scored) < len(output.prompt_token_ids)
            and not output.finished
        ):
            scored = None  # another sequence has outrun the one that scores the prompt
        self._has_prompt_logprobs |= scored is not None
        return dataclasses.replace(output, outputs=news, prompt_logprobs=scored)

    def _new_part(self, whole: CompletionOutput) -> CompletionOutput | None:
        seen, self._seen[whole.index] = self._seen.get(whole.index), whole
        tokens, characters = (len(seen.token_ids), len(seen.text)) if seen else (0, 0)
        has_just_ended = whole.finished() and not (seen and seen.finished())
        if len(whole.token_ids) == tokens and not has_just_ended:
            return None
        return dataclasses.replace(
            whole,
            text=whole.text[characters:],
            token_ids=whole.token_ids[tokens:],
            logprobs=whole.logprobs and whole.logprobs[tokens:],
            token_logprobs=whole.token_logprobs and whole.token_logprobs[tokens:],
        )
