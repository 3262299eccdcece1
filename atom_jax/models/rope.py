"""Rotary position embeddings. The frequencies are constants of the config, not weights."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from atom_jax.kernels.rope_cache import Rotation

Frequencies = Float[np.ndarray, " half_turned"]


@dataclasses.dataclass(frozen=True)
class Rope:
    """The angle by which each pair of a head's values turns from one position to the next."""

    kind: str
    frequencies: tuple[float, ...] = dataclasses.field(repr=False)
    magnitude: float = 1.0
    # LongRoPE turns the whole of a sequence that is longer than `switch` by other frequencies.
    switch: int | None = None
    long_frequencies: tuple[float, ...] = dataclasses.field(default=(), repr=False)

    @classmethod
    def from_parameters(
        cls, parameters: Mapping[str, Any], head_dim: int, context_length: int | None = None
    ) -> "Rope":
        """Build from transformers' `rope_parameters`. LongRoPE needs the `context_length` too."""
        kind = parameters["rope_type"]
        if kind not in (known := [*_SCALINGS, "proportional"]):
            raise ValueError(
                f"RoPE type {kind!r} is not supported; the known ones are {', '.join(known)}. "
                "To run without scaling, pass hf_overrides={'rope_scaling': None}."
            )
        share = parameters.get("partial_rotary_factor") or 1
        if isinstance(share, str) or not np.isfinite(share):
            raise ValueError(
                f"partial_rotary_factor must be a finite number; got {share!r}. Check config.json."
            )
        if kind == "proportional":
            return cls._proportional(parameters, head_dim)
        turned = int(head_dim * share)
        if turned % 2 or not 0 < turned <= head_dim:
            raise ValueError(
                f"RoPE turns pairs, but a partial_rotary_factor of {share} makes {turned} of a "
                f"head's {head_dim} values. Check config.json."
            )
        # Rounded as in training, where they were float32: late positions magnify a last bit.
        exponents = np.arange(0, turned, 2, dtype=np.float32) / np.float32(turned)
        plain = 1 / (float(parameters["rope_theta"]) ** exponents.astype(float)).astype(np.float32)
        frequencies = tuple(_SCALINGS[kind](plain, parameters).tolist())
        if kind == "longrope":
            return cls(
                kind,
                frequencies,
                magnitude=_longrope_magnitude(parameters, context_length),
                switch=parameters["original_max_position_embeddings"],
                long_frequencies=tuple(_longrope(plain, parameters, "long_factor").tolist()),
            )
        return cls(kind, frequencies, _yarn_magnitude(parameters) if kind == "yarn" else 1.0)

    @classmethod
    def _proportional(cls, parameters: Mapping[str, Any], head_dim: int) -> "Rope":
        """Gemma 4's partial RoPE: a whole head's frequencies, of which the slow ones are zero."""
        whole = {"rope_type": "linear", "factor": parameters.get("factor", 1.0)}
        whole["rope_theta"] = parameters["rope_theta"]
        frequencies = np.array(cls.from_parameters(whole, head_dim).frequencies)
        frequencies[int(parameters.get("partial_rotary_factor", 1.0) * head_dim // 2) :] = 0
        return cls("proportional", tuple(frequencies.tolist()))

    def rotation(
        self, positions: Int[Array, " tokens"], lengths: Int[Array, " tokens"]
    ) -> Rotation:
        """The cosines and sines of tokens at these positions, in sequences of these lengths."""
        frequencies = jnp.array(self.frequencies, jnp.float32)
        if self.switch is not None:
            long = jnp.array(self.long_frequencies, jnp.float32)
            frequencies = jnp.where(lengths[:, None] > self.switch, long, frequencies)
        angles = positions[:, None].astype(jnp.float32) * frequencies
        cos, sin = jnp.cos(angles) * self.magnitude, jnp.sin(angles) * self.magnitude
        # Without the barrier, the compiler may work them out again in every layer.
        return lax.optimization_barrier((cos, jnp.stack([-sin, sin], axis=-2)))


def extended_context(parameters: Mapping[str, Any], stated: int) -> int:
    """Linear and YaRN configs often state the length from before the scaling."""
    if parameters["rope_type"] == "linear":
        return int(stated * parameters["factor"])
    if parameters["rope_type"] == "yarn":
        original = parameters["original_max_position_embeddings"]
        return max(stated, int(original * parameters["factor"]))
    return stated


def _blend(plain: Frequencies, factor: float, slowed: Frequencies) -> Frequencies:
    """Slow each frequency by `factor`, to the degree `slowed`."""
    slowed = np.clip(slowed, 0, 1)
    return plain / factor * slowed + plain * (1 - slowed)


def _llama3(plain: Frequencies, parameters: Mapping[str, Any]) -> Frequencies:
    turns = parameters["original_max_position_embeddings"] * plain / (2 * math.pi)
    low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
    return _blend(plain, parameters["factor"], (high - turns) / (high - low))


def _yarn(plain: Frequencies, parameters: Mapping[str, Any]) -> Frequencies:
    def index_with(turns: float) -> float:
        wavelength = parameters["original_max_position_embeddings"] / turns
        return len(plain) * math.log(wavelength / (2 * math.pi), parameters["rope_theta"])

    low = index_with(parameters.get("beta_fast") or 32)
    high = index_with(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * len(plain) - 1)
    ramp = (np.arange(len(plain), dtype=np.float32) - low) / (high - low or 1e-3)
    return _blend(plain, parameters["factor"], ramp)


def yarn_growth(parameters: Mapping[str, Any], rate: float) -> float:
    """The factor by which YaRN lengthens queries and keys, at that rate."""
    return 1 + 0.1 * rate * math.log(max(parameters["factor"], 1))


def _yarn_magnitude(parameters: Mapping[str, Any]) -> float:
    growth = functools.partial(yarn_growth, parameters)
    if parameters.get("attention_factor") is not None:
        return float(parameters["attention_factor"])
    if parameters.get("mscale") and parameters.get("mscale_all_dim"):
        return growth(parameters["mscale"]) / growth(parameters["mscale_all_dim"])
    return growth(1)


def _longrope(
    plain: Frequencies, parameters: Mapping[str, Any], name: str = "short_factor"
) -> Frequencies:
    if len(factors := parameters[name]) != len(plain):
        raise ValueError(
            f"LongRoPE's {name} has {len(factors)} entries, but a head turns {len(plain)} pairs. "
            "Check config.json."
        )
    return plain / np.array(factors, np.float32)


def _longrope_magnitude(parameters: Mapping[str, Any], context_length: int | None) -> float:
    if parameters.get("attention_factor") is not None:
        return float(parameters["attention_factor"])
    original, factor = parameters["original_max_position_embeddings"], parameters.get("factor")
    if factor is None:
        if context_length is None:
            raise ValueError("This LongRoPE states no factor. Pass the model's context_length.")
        factor = context_length / original
    return math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))


_SCALINGS: dict[str, Callable[[Frequencies, Mapping[str, Any]], Frequencies]] = {
    "default": lambda plain, parameters: plain,
    "linear": lambda plain, parameters: plain / parameters["factor"],
    "llama3": _llama3,
    "longrope": _longrope,
    "yarn": _yarn,
}
