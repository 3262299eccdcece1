"""The model `atom_jax` of lm-evaluation-harness. Importing this module registers it."""

import argparse
import itertools
import sys
from collections.abc import Sequence
from typing import Any

import jax
import lm_eval.models  # noqa: F401  (the harness lists its own models only while it has none)
import numpy as np
from lm_eval import utils
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models import utils as model_utils

from atom_jax.engine import LLM
from atom_jax.outputs import RequestOutput
from atom_jax.requests import SamplingParams
from atom_jax.text.chat import chat_text
from atom_jax.text.prompts import encode
from atom_jax.training import unembed

Likelihood = tuple[float, bool]  # a continuation's logprob, and whether it is the greedy one

_AT_ONCE = 2048  # requests, whose logprobs the host then holds
_FULL_AT_ONCE = 8  # requests that fill the context, whose last hidden states it holds too


@register_model("atom_jax")
class AtomJaxLM(TemplateLM):
    """An engine, as the harness drives it. It tokenises and truncates as `--model hf` does.

    Args:
        pretrained: A Hub id, a folder, `Params`, or an `LLM`.
        max_length: The context. By default it is the engine's `max_model_len`.
        **options: Those of `LLM`. The engine chooses its own batches and device.

    Example:
        results = lm_eval.simple_evaluate(AtomJaxLM(params), tasks=["lambada_openai"])
    """

    def __init__(
        self,
        pretrained: Any,
        *,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        add_bos_token: bool | None = None,
        lora_request: Any = None,
        batch_size: Any = None,
        max_batch_size: Any = None,
        device: Any = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if isinstance(pretrained, LLM) and options:
            raise TypeError(f"This engine has started already, so it takes no {min(options)}.")
        options = {"max_model_len": max_length} | options
        self.llm = pretrained if isinstance(pretrained, LLM) else LLM(pretrained, **options)
        self.tokenizer: Any = self.llm.get_tokenizer()
        self.max_length = min(max_length or sys.maxsize, self.llm.max_model_len)
        self.max_gen_toks, self.add_bos_token = max_gen_toks, add_bos_token
        self.lora_request = lora_request

    @property
    def eot_token_id(self) -> int:
        return int(self.tokenizer.eos_token_id)

    @property
    def prefix_token_id(self) -> int:
        bos = self.tokenizer.bos_token_id
        return self.eot_token_id if bos is None else int(bos)

    @property
    def tokenizer_name(self) -> str:
        return str(self.tokenizer.name_or_path).replace("/", "__")

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        adds = self.add_bos_token if add_special_tokens is None else add_special_tokens
        return list(encode(self.tokenizer, string, add_special_tokens=adds is not False))

    def apply_chat_template(self, chat_history: Any, add_generation_prompt: bool = True) -> str:
        ending = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": not add_generation_prompt,
        }
        return chat_text(self.tokenizer, chat_history, "The chat", **ending)

    def _run(self, prompts: Any, options: list[SamplingParams], quiet: bool) -> list[RequestOutput]:
        return self.llm.generate(prompts, options, not quiet, lora_request=self.lora_request)

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[Likelihood]:
        """Score the continuations only, so that the prefix cache computes a shared context once."""
        texts = [(context + rest)[-self.max_length - 1 :] for _, context, rest in requests]
        counts = [len(rest) for *_, rest in requests]
        if max(counts, default=0) > self.max_length:
            raise ValueError(f"A continuation is longer than max_length ({self.max_length}).")
        results: list[Likelihood] = [(0.0, True)] * len(requests)
        for is_full, most in (False, _AT_ONCE), (True, _FULL_AT_ONCE):
            own = [n for n, ids in enumerate(texts) if (len(ids) > self.max_length) == is_full]
            own = sorted((n for n in own if counts[n]), key=texts.__getitem__)
            for batch in (own[start : start + most] for start in range(0, len(own), most)):
                options = [self._scoring(texts[n], counts[n]) for n in batch]
                prompts = [texts[n][: self.max_length] for n in batch]
                for n, output in zip(batch, self._run(prompts, options, disable_tqdm), strict=True):
                    results[n] = self._likelihood(texts[n], counts[n], output)
                    if requests[n][0] is not None:
                        self.cache_hook.add_partial("loglikelihood", requests[n][0], results[n])
        return results

    def _scoring(self, ids: list[int], count: int) -> SamplingParams:
        """The options that score the last `count` of `ids`.

        A token past the context is only predicted, which takes the last hidden state.
        """
        return SamplingParams(
            max_tokens=0,
            prompt_logprobs=0,
            prompt_logprob_start=len(ids) - count - 1,
            capture={"residual": -1} if len(ids) > self.max_length else None,
            detokenize=False,
        )

    def _likelihood(self, ids: list[int], count: int, output: RequestOutput) -> Likelihood:
        entries: Any = output.prompt_logprobs
        found = [entries[n][ids[n]] for n in range(len(ids) - count, len(entries))]
        total, is_greedy = sum(e.logprob for e in found), all(e.rank == 1 for e in found)
        if output.activations:
            logits = unembed(self.llm.params, output.activations["residual", -1][-1])
            last = np.asarray(jax.nn.log_softmax(logits))
            total, is_greedy = total + last[ids[-1]], is_greedy and last.argmax() == ids[-1]
        return float(total), bool(is_greedy)

    def loglikelihood_rolling(self, requests: Any, disable_tqdm: bool = False) -> list[float]:
        def windows_of(text: str) -> list[Any]:
            ids, prefix = self.tok_encode(text), self.prefix_token_id
            windows = utils.get_rolling_token_windows(ids, prefix, self.max_length, context_len=1)
            return [(None, *utils.make_disjoint_window(window)) for window in windows]

        by_text = [windows_of(*request.args) for request in requests]
        found = iter(self._loglikelihood_tokens([*itertools.chain(*by_text)], disable_tqdm))
        totals = [sum(next(found)[0] for _ in windows) for windows in by_text]
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: Any, disable_tqdm: bool = False) -> list[str]:
        prompts, options, stops = [], [], []
        for context, given in (request.args for request in requests):
            fields = dict(model_utils.normalize_gen_kwargs(given, self.max_gen_toks))
            until, most = fields.pop("until"), fields.pop("max_gen_toks")
            if most >= self.max_length:
                raise ValueError(f"max_gen_toks={most} leaves no room in {self.max_length} tokens.")
            if not fields.pop("do_sample"):
                fields["temperature"] = 0.0
            ids, stop = self.tok_encode(context)[most - self.max_length :], filter(None, until)
            prompts.append(ids or [self.eot_token_id])
            options.append(SamplingParams(max_tokens=most, stop=list(stop), **fields))
            stops.append(until)
        answers = []
        outputs = self._run(prompts, options, disable_tqdm)
        for request, until, output in zip(requests, stops, outputs, strict=True):
            # Decoded alone, as `hf` decodes it. With SentencePiece that drops a leading space.
            text = self.tokenizer.decode(output.outputs[0].token_ids, skip_special_tokens=True)
            answers.append(model_utils.postprocess_generated_text(text, until, None))
            self.cache_hook.add_partial("generate_until", request.args, answers[-1])
        return answers


def run_command(arguments: Sequence[str]) -> int:
    """The harness's own command line, with `--model atom_jax` as its default."""
    from lm_eval.__main__ import cli_evaluate

    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    finder.add_argument("--model", "-M")
    named = finder.parse_known_args(arguments)[0].model or arguments[:1] in (["ls"], ["validate"])
    before, sys.argv = sys.argv, ["lm_eval", *arguments, *["--model", "atom_jax"] * (not named)]
    try:
        cli_evaluate()
    finally:
        sys.argv = before
    return 0
