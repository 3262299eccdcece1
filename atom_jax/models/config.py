"""What a model's layers are built from. Frozen, so that it can key a compilation."""

import dataclasses
from typing import Literal, NamedTuple, get_args

from flax import nnx

from atom_jax.checks import check_choice
from atom_jax.models.rope import Rope

NormKind = Literal["rms", "layer"]
BlockKind = Literal["pre-norm", "post-norm", "parallel", "parallel-one-norm"]


class LayerConfig(NamedTuple):
    """What may differ from one layer to the next."""

    scale: float  # of the attention scores
    window: int | None = None
    sparse: bool = False  # whether it has experts in place of the MLP
    recurrent: bool = False  # whether it has a recurrence in place of attention


class ExpertsConfig(NamedTuple):
    total: int
    chosen: int  # by each token
    width: int  # of each one's MLP
    renormalise: bool  # whether the chosen ones' shares are scaled to sum to 1
    shared_width: int = 0  # of an MLP that every token passes through as well


class Pooling(NamedTuple):
    """How a prompt's last hidden states become an embedding, or a classifier's scores."""

    pooling_type: str = "LAST"
    normalize: bool = True
    prompt: str = ""  # that is put before each text
    as_chat: bool = False  # whether a text goes through the chat template, as a user's message
    num_labels: int = 0  # of the head's `score`, if it has one
    activation: str | None = None  # from its logits to probabilities
    pad_token_id: int | None = None  # a classifier reads the last token that is not this one
    generates: bool = True  # whether the checkpoint has a language model's head


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """A model's sizes and choices. An architecture that has more adds them in a subclass."""

    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    layers: tuple[LayerConfig, ...] = dataclasses.field(repr=False)
    context_length: int
    rope: Rope | None  # with neither this nor `alibi`, positions are learned
    norm: NormKind
    norm_eps: float
    activation: str
    gated_mlp: bool
    tied_embeddings: bool
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False  # one norm for all the query heads, and one for all the key heads
    head_norms: bool = False  # a layer norm of its own, with no bias, for each of those heads
    alibi: tuple[float, ...] = dataclasses.field(default=(), repr=False)  # each head's slope
    experts: ExpertsConfig | None = None
    # In a parallel block, attention and the MLP both read the block's input.
    block: BlockKind = "pre-norm"
    final_norm: bool = True
    norm_weights: bool = True
    norm_offset: float = 0.0  # an RMS norm multiplies by this plus its scale
    embedding_size: int | None = None  # if it is projected to and from the hidden size
    # Each layer's key scale and value scale. An FP8 cache holds keys and values divided by them.
    kv_scales: tuple[tuple[float, float], ...] = dataclasses.field(default=(), repr=False)
    pooling: Pooling = dataclasses.field(default=Pooling(), repr=False)
    # The NNX module that is built from this config. `None` is the standard `Decoder`.
    architecture: type[nnx.Module] | None = None
    # What a mesh needs so that the weights divide. `num_kv_heads` counts the copies.
    kv_copies: int = 1
    vocab_padding: int = 0

    def __post_init__(self) -> None:
        check_choice("norm", self.norm, get_args(NormKind))
        check_choice("block", self.block, get_args(BlockKind))
        architecture = self.architecture or nnx.Module
        if not isinstance(architecture, type) or not issubclass(architecture, nnx.Module):
            raise TypeError(
                "An architecture is an NNX module class, such as a subclass of "
                f"atom_jax.models.Decoder; got {architecture!r:.60}"
            )
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.type is bool and value not in (True, False, None):
                raise ValueError(f"{field.name} must be True or False; got {value!r:.60}")
        if self.alibi and len(self.alibi) != self.num_heads:
            raise ValueError(f"alibi needs a slope for each of the {self.num_heads} heads.")
        if self.kv_scales and len(self.kv_scales) != len(self.layers):
            raise ValueError(f"kv_scales needs a pair for each of the {len(self.layers)} layers.")
        if any(layer.window is not None and layer.window < 1 for layer in self.layers):
            raise ValueError("A sliding window must be at least 1, or None. Check config.json.")
        if self.experts is None and any(layer.sparse for layer in self.layers):
            raise ValueError("Some layers are sparse, but experts is None. Pass an ExpertsConfig.")
        if self.num_heads % self.num_kv_heads:
            raise ValueError(
                f"The config's {self.num_heads} attention heads do not divide among its "
                f"{self.num_kv_heads} key-value heads. Check config.json."
            )
        if self.experts and not 0 < self.experts.chosen <= self.experts.total:
            raise ValueError(
                f"The config has each token choose {self.experts.chosen} of "
                f"{self.experts.total} experts. Check config.json."
            )

    @property
    def group(self) -> int:
        """Query heads for each KV head."""
        return self.num_heads // self.num_kv_heads

    @property
    def residual_size(self) -> int:
        """The width of what one layer hands to the next."""
        return self.hidden_size

    @property
    def unpadded(self) -> "ModelConfig":
        """The config as the checkpoint has it, without a mesh's copies and padding."""
        heads = self.num_kv_heads // self.kv_copies
        return dataclasses.replace(self, num_kv_heads=heads, kv_copies=1, vocab_padding=0)


@dataclasses.dataclass(frozen=True)
class GenerationDefaults:
    """What a checkpoint's `generation_config.json` says."""

    eos_token_ids: tuple[int, ...] = ()
    sampling: tuple[tuple[str, float], ...] = ()  # fields of `SamplingParams`
