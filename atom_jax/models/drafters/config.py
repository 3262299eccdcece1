"""What a drafter's layers are built from, beyond what any model's are."""

import dataclasses
from typing import Literal

from atom_jax.models.config import ModelConfig

Method = Literal["eagle3", "dflash", "mtp"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class DrafterConfig(ModelConfig):
    """A drafter's sizes and choices.

    `vocab_size` is that of its head, which may know only the target's commonest tokens. With
    `tied_embeddings` it has no head matrix, and uses the target's.
    """

    method: Method
    target_vocab_size: int
    target_hidden_size: int
    feature_layers: tuple[int, ...]  # the target's layers whose outputs it reads, from 0
    own_embeddings: bool = False  # or else it uses the target's
    num_speculative_tokens: int | None = None  # what its checkpoint recommends
    norm_before_fc: bool = False  # one norm over all the features
    fc_norm: bool = False  # a norm for each feature
    # EAGLE-3 and MTP
    norm_before_residual: bool = False  # the residual stream starts from the normed hidden state
    norm_output: bool = False  # the next pass reads the hidden state after the final norm
    # DFlash
    mask_token_id: int | None = None
    causal_layers: tuple[int, ...] = ()  # in these, a block's tokens do not see later ones
