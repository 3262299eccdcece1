"""`BeamSearchParams`: how to search for a prompt's likeliest completions."""

import dataclasses

from atom_jax.checks import check_switches, checked_integer, checked_number


@dataclasses.dataclass(frozen=True)
class BeamSearchParams:
    """The options of `beam_search`.

    Attributes:
        beam_width: How many sequences are kept at each step, and returned.
        temperature: As in vLLM it changes nothing: beams are ranked by the model's own logprobs.
        length_penalty: A beam's score is its logprob divided by its length to this power.
        include_stop_str_in_output: No effect, since a beam search has no stop strings.

    Example:
        (out,) = llm.beam_search(["Rivers flow"], BeamSearchParams(beam_width=4, max_tokens=20))
    """

    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    def __post_init__(self) -> None:
        checked_integer("beam_width", self.beam_width, low=1)
        checked_integer("max_tokens", self.max_tokens, low=1)
        checked_number("temperature", self.temperature, low=0)
        checked_number("length_penalty", self.length_penalty, -20, 20)
        check_switches(ignore_eos=self.ignore_eos, skip_special_tokens=self.skip_special_tokens)
