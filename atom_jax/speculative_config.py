"""`speculative_config`, validated. Its keys are vLLM's, and `proposer` is our own."""

import dataclasses
import numbers
from collections.abc import Callable, Mapping
from typing import Any

from atom_jax.checks import check_choice, check_counts, check_switches, refuse_unknown

METHODS = ("ngram", "draft_model", "eagle3", "dflash", "mtp", "custom")
MOST_DRAFTS = 31  # each is a pass of the drafter, and a row of logits for every sequence
NO_LENGTH = "speculative_config needs num_speculative_tokens, such as 4."
_MOST_LOOKUP = 64
_DEFAULT_LOOKUP = 5


@dataclasses.dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
    """How drafts are made. docs/speculation.md explains each key."""

    method: str | None = None  # `None`: whichever the checkpoint in `model` is for
    model: Any = None  # a Hub id, a folder, or loaded weights
    revision: str | None = None
    quantization: str | None = None
    num_speculative_tokens: int | None = None  # `None`: the checkpoint's own default
    prompt_lookup_min: int | None = None
    prompt_lookup_max: int | None = None
    proposer: Callable[..., Any] | None = dataclasses.field(default=None, repr=False)
    enable_adaptive_verification: bool = True
    rejection_sample_method: str = "standard"
    synthetic_acceptance_length: float | None = None

    def __post_init__(self) -> None:
        if isinstance(self.model, str) and self.model in ("ngram", "[ngram]"):  # as vLLM allows
            object.__setattr__(self, "method", self.method or "ngram")
            object.__setattr__(self, "model", None)
        if self.method in ("qwen3_5_mtp", "qwen3_next_mtp"):  # as in vLLM
            object.__setattr__(self, "method", "mtp")
        if self.method is None and self.proposer is not None:
            object.__setattr__(self, "method", "custom")
        check_switches(enable_adaptive_verification=self.enable_adaptive_verification)
        self._check_method()
        self._check_lengths()
        self._check_forced_acceptance()

    @property
    def lookup_range(self) -> tuple[int, int]:
        """The shortest and the longest n-gram. As in vLLM, one that is left out is the other."""
        shortest, longest = self.prompt_lookup_min, self.prompt_lookup_max
        given = shortest or longest or _DEFAULT_LOOKUP
        return int(given), int(longest or given)

    def _check_method(self) -> None:
        if self.method is not None:
            check_choice("speculative_config's method", self.method, METHODS)
        has_checkpoint = self.method not in ("ngram", "custom")
        if has_checkpoint and self.model is None and self.method != "mtp":
            raise ValueError(
                "speculative_config needs a model (the drafter's Hub id or folder), "
                "method='ngram', or a proposer of your own."
            )
        if self.method == "custom" and not callable(self.proposer):
            raise TypeError("speculative_config's proposer must be a function of (tokens, length).")
        applies = dict.fromkeys(("model", "revision", "quantization"), has_checkpoint)
        applies |= dict.fromkeys(("prompt_lookup_min", "prompt_lookup_max"), self.method == "ngram")
        applies["proposer"] = self.method == "custom"
        for key, is_used in applies.items():
            if getattr(self, key) is not None and not is_used:
                raise ValueError(
                    f"speculative_config's {key} does not apply to method={self.method!r}. "
                    "Leave it out, or name the method that it is for."
                )

    def _check_lengths(self) -> None:
        check_counts(
            num_speculative_tokens=self.num_speculative_tokens,
            prompt_lookup_min=self.prompt_lookup_min,
            prompt_lookup_max=self.prompt_lookup_max,
        )
        drafts = self.num_speculative_tokens
        if drafts is None and (self.model is None or self.method in ("draft_model", "mtp")):
            raise ValueError(NO_LENGTH)
        if drafts is not None and drafts > MOST_DRAFTS:
            raise ValueError(f"num_speculative_tokens must be at most {MOST_DRAFTS}; got {drafts}")
        shortest, longest = self.lookup_range
        if not shortest <= longest <= _MOST_LOOKUP:
            raise ValueError(
                f"prompt_lookup_max must be from prompt_lookup_min to {_MOST_LOOKUP}; "
                f"got {shortest} and {longest}"
            )

    def _check_forced_acceptance(self) -> None:
        """It gives wrong tokens, so it takes both of its keys."""
        method, length = self.rejection_sample_method, self.synthetic_acceptance_length
        check_choice("rejection_sample_method", method, ("standard", "synthetic"))
        if (method == "synthetic") != (length is not None):
            raise ValueError(
                "rejection_sample_method='synthetic' and synthetic_acceptance_length go together. "
                "They accept drafts whatever the model says, for timing only: pass both or neither."
            )
        most = (self.num_speculative_tokens or 0) + 1
        if length is not None and not (isinstance(length, numbers.Real) and 1 <= length <= most):
            raise ValueError(
                "synthetic_acceptance_length must be from 1 to num_speculative_tokens + 1; "
                f"got {length!r}"
            )


def parse_speculative_config(given: Any) -> SpeculativeConfig | None:
    """The option's value, from a dict. A key whose value is `None` has its default."""
    if given is None or isinstance(given, SpeculativeConfig):
        return given
    if not isinstance(given, Mapping):
        raise TypeError(
            "speculative_config must be a dict, such as "
            f"{{'method': 'ngram', 'num_speculative_tokens': 4}}; got {given!r:.60}"
        )
    keys = [field.name for field in dataclasses.fields(SpeculativeConfig)]
    refuse_unknown(list(map(str, given)), keys, "key of speculative_config")
    return SpeculativeConfig(**{key: value for key, value in given.items() if value is not None})
