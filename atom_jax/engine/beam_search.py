"""Beam search, as rounds of requests for one token. The prefix cache keeps the beams' pages."""

import dataclasses
from collections.abc import Callable, Sequence

from atom_jax.engine.input_processor import InputProcessor
from atom_jax.engine.request_state import RequestState
from atom_jax.outputs import BeamSearchOutput, BeamSearchSequence, RequestOutput
from atom_jax.progress import progress_bar
from atom_jax.requests import BeamSearchParams, RequestAdapter, SamplingParams
from atom_jax.text.prompts import given_salt


class Search:
    """The beams of one prompt."""

    def __init__(
        self,
        inputs: InputProcessor,
        params: BeamSearchParams,
        given: object,
        label: str,
        adapter: RequestAdapter | None,
    ) -> None:
        self._inputs, self._params, self._label, self._adapter = inputs, params, label, adapter
        self._ends = () if params.ignore_eos else inputs.eos_token_ids
        # Enough candidates that `beam_width` of them go on, as in transformers.
        wanted = min(2 * params.beam_width, inputs.params.config.vocab_size)
        if wanted > inputs.spec.max_logprobs:
            raise ValueError(
                f"beam_width={params.beam_width} reads {wanted} logprobs a step. Start the engine "
                f"with max_logprobs={wanted}."
            )
        sampling = SamplingParams(max_tokens=1, temperature=0, logprobs=wanted, detokenize=False)
        first = inputs.process(given, sampling, label)
        self._prompt, self._sampling = first.prompt, first.options  # which hold any prompt_embeds
        self._text_start = len(first.prompt.token_ids) if first.has_prompt_embeds else 0
        self._salt = given_salt(given, label)
        self._longest = min(len(self._prompt.token_ids) + params.max_tokens, inputs.max_model_len)
        self._live = [BeamSearchSequence(list(self._prompt.token_ids), [])]
        self._ended: list[BeamSearchSequence] = []

    @property
    def has_ended(self) -> bool:
        return not self._live

    def _score(self, beam: BeamSearchSequence) -> float:
        return beam.cum_logprob / len(beam.logprobs) ** self._params.length_penalty

    def _best(self, beams: list[BeamSearchSequence]) -> list[BeamSearchSequence]:
        return sorted(beams, key=self._score, reverse=True)[: self._params.beam_width]

    def requests(self) -> list[RequestState]:
        """A request for the next token's logprobs in each beam that goes on."""
        prompts = ({"prompt_token_ids": b.tokens, "cache_salt": self._salt} for b in self._live)
        return [
            self._inputs.process(prompt, self._sampling, self._label, adapter=self._adapter)
            for prompt in prompts
        ]

    def advance(self, outputs: Sequence[RequestOutput]) -> None:
        """Take the results of `requests`."""
        candidates = []
        for beam, output in zip(self._live, outputs, strict=True):
            (completion,) = output.outputs
            if not completion.logprobs:
                raise FloatingPointError(f"{self._label}: {completion.stop_reason}")
            (entry,) = completion.logprobs
            for token, each in entry.items():
                if token < self._inputs.spec.sampled_vocab_size:
                    candidates.append((beam.cum_logprob + each.logprob, token, beam, entry))
        candidates.sort(key=lambda candidate: -candidate[0])

        self._live, width = [], self._params.beam_width
        for rank, (total, token, beam, entry) in enumerate(candidates):
            if len(self._live) == width:
                break
            longer = BeamSearchSequence([*beam.tokens, token], [*beam.logprobs, entry], total)
            if token not in self._ends:
                self._live.append(longer)
            elif rank < width:  # an end counts only if it would have been among the beams
                self._ended.append(dataclasses.replace(longer, finish_reason="stop"))
        if self._live and len(self._live[0].tokens) == self._longest:
            self._ended += [dataclasses.replace(b, finish_reason="length") for b in self._live]
            self._live = []
        self._ended = self._best(self._ended)
        if self._live and not self._may_improve():
            self._live = []

    def _may_improve(self) -> bool:
        """Whether a live beam could yet beat an ended one, if its later tokens cost nothing."""
        if len(self._ended) < self._params.beam_width:
            return True
        best, penalty = self._live[0], self._params.length_penalty
        most = self._longest - len(self._prompt.token_ids)
        length = most if penalty > 0 else len(best.logprobs)
        return best.cum_logprob / length**penalty > self._score(self._ended[-1])

    def output(self) -> BeamSearchOutput:
        if (tokenizer := self._inputs.params.tokenizer) is not None:
            for beam in self._ended:
                tokens, skip = beam.tokens[self._text_start :], self._params.skip_special_tokens
                beam.text = tokenizer.decode(tokens, skip_special_tokens=skip)
        return BeamSearchOutput(self._ended)


def run_searches(
    searches: Sequence[Search],
    run: Callable[[list[RequestState]], list[RequestOutput]],
    at_once: int,
    use_tqdm: bool,
) -> list[BeamSearchOutput]:
    """Advance up to `at_once` searches together, until all have ended."""
    waiting, running = list(reversed(searches)), list[Search]()
    with progress_bar("Searching", len(searches), show=use_tqdm, unit="prompt") as bar:
        while waiting or running:
            while waiting and len(running) < at_once:
                running.append(waiting.pop())
            requests = [search.requests() for search in running]
            outputs = iter(run([request for each in requests for request in each]))
            for search, own in zip(running, requests, strict=True):
                search.advance([next(outputs) for _ in own])
            bar.update(sum(search.has_ended for search in running))
            running = [search for search in running if not search.has_ended]
    return [search.output() for search in searches]
