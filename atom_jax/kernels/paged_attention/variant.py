"""What sets one layer's attention apart from another's, as one value."""

import dataclasses
from collections.abc import Callable
from typing import NotRequired, TypedDict

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from atom_jax.kernels.paged_attention.alibi import alibi_bias
from atom_jax.kernels.paged_attention.stripes import Stripes

PerHead = Float[Array, "kv_heads group"]

# Every backend takes `scale` and `window`. It is passed these only when a layer uses them.
OPTIONAL_FIELDS = ("soft_cap", "slopes", "sinks", "value_dim", "stripes")


class VariantFields(TypedDict):
    """An `AttentionVariant` as keyword arguments, which is how a backend is passed one."""

    scale: NotRequired[float]
    window: NotRequired[int | None]
    soft_cap: NotRequired[float | None]
    slopes: NotRequired[PerHead | None]
    sinks: NotRequired[PerHead | None]
    value_dim: NotRequired[int | None]
    stripes: NotRequired[Stripes | None]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AttentionVariant:
    """How a layer turns the products of queries and keys into attention weights.

    Attributes:
        scale: Multiplies the products, usually `head_dim ** -0.5`.
        window: A query sees only this many tokens, its own included.
        soft_cap: Scaled scores become `soft_cap * tanh(scores / soft_cap)`, as in Gemma 2.
        slopes: ALiBi's slope for each query head. As in Falcon, the bias comes before the scale.
        sinks: One more logit for each query head in the softmax's denominator, as in gpt-oss.
            It is neither scaled nor capped.
        value_dim: Only the first so many numbers of a value count, as in DeepSeek's latents.
        stripes: The pages are one device's part of a split context. The engine sets it.

    Example:
        gemma2 = AttentionVariant(scale=256**-0.5, window=4096, soft_cap=50.0)
        attended = paged_attention(queries, pages, batch, gemma2)
    """

    scale: float = dataclasses.field(metadata={"static": True})
    window: int | None = dataclasses.field(default=None, metadata={"static": True})
    soft_cap: float | None = dataclasses.field(default=None, metadata={"static": True})
    slopes: PerHead | None = None
    sinks: PerHead | None = None
    value_dim: int | None = dataclasses.field(default=None, metadata={"static": True})
    stripes: Stripes | None = dataclasses.field(default=None, metadata={"static": True})

    def __post_init__(self) -> None:
        if self.window is not None and self.window < 1:
            raise ValueError(f"window must be at least 1, or None for none, not {self.window}.")
        if self.soft_cap is not None and not 0 < self.soft_cap < float("inf"):
            raise ValueError(
                f"soft_cap must be positive and finite, or None for none, not {self.soft_cap}."
            )

    @property
    def features(self) -> tuple[str, ...]:
        """The names of the `OPTIONAL_FIELDS` that are in use."""
        return tuple(name for name in OPTIONAL_FIELDS if getattr(self, name) is not None)

    def keywords(self) -> dict[str, float | Array | Stripes | None]:
        """The keyword arguments that a backend is called with."""
        return {name: getattr(self, name) for name in ("scale", "window", *self.features)}

    def map_heads(self, arrange: Callable[[Array], Array]) -> "AttentionVariant":
        """This variant with `arrange` applied to the arrays that have a number for each head."""
        slopes, sinks = (None if x is None else arrange(x) for x in (self.slopes, self.sinks))
        return dataclasses.replace(self, slopes=slopes, sinks=sinks)

    def visible(
        self, query_positions: Int[Array, "*#shape"], key_positions: Int[Array, "*#shape"]
    ) -> Bool[Array, "*shape"]:
        """Whether each query sees each key: the causal mask, and the window."""
        causal = key_positions <= query_positions
        if self.window is None:
            return causal
        return causal & (key_positions > query_positions - self.window)

    def scores(
        self, products: Float[Array, "*shape"], key_positions: Int[Array, "*#shape"]
    ) -> Float[Array, "*shape"]:
        """The softmax's logits, from float32 products of queries and keys. Nothing is masked.

        The slopes must broadcast against the products. For products of shape
        `[..., kv_heads, group, queries, keys]`:

            variant.map_heads(lambda x: x[..., None, None]).scores(products, key_positions)
        """
        return self.capped(self.biased(products, key_positions)) * self.multiplier

    # The three steps of `scores`. A kernel folds the last into its exponential.

    def biased(
        self, products: Float[Array, "*shape"], key_positions: Int[Array, "*#shape"]
    ) -> Float[Array, "*shape"]:
        """The products with ALiBi's bias, if there are slopes."""
        if self.slopes is None:
            return products
        return products + alibi_bias(self.slopes, key_positions)

    def capped(self, products: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        """The products squashed to between -1 and 1, if there is a soft cap."""
        if self.soft_cap is None:
            return products
        return jnp.tanh(products * (self.scale / self.soft_cap))

    @property
    def multiplier(self) -> float:
        """The factor that turns the result of `capped` into logits."""
        return self.scale if self.soft_cap is None else self.soft_cap
