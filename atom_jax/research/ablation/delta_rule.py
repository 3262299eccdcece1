"""The shapes of `delta_rule`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from atom_jax.kernels.backends import Call
from atom_jax.kernels.paged_attention import RaggedBatch, pages_shape
from atom_jax.kernels.recurrence import GatedDeltaRule, Problem, StateRows, layout
from atom_jax.kernels.recurrence.delta_rule import DEFERRED_LINES, DeltaState
from atom_jax.kernels.recurrence.op import call_of
from atom_jax.research.ablation.case import Case, Run, TileSettings, one_change_each
from atom_jax.research.ablation.timing import random_array

_PAGE = jax.ShapeDtypeStruct(pages_shape(1, 4, 16, 256), jnp.bfloat16)  # Qwen3.5-9B's
_CONV_WIDTH = 4


@dataclasses.dataclass
class DeltaRule(Case):
    """A step of Gated DeltaNet, such as `DeltaRule("8 decodes", [1] * 8)`.

    Each call is a layer, with states of its own in the one array of pages.
    """

    name: str
    query_lens: list[int]
    heads: int = 16
    group: int = 2
    head_dim: int = 128
    op = "delta_rule"

    def __post_init__(self) -> None:
        self.tokens, self.channels = sum(self.query_lens), (2 + self.group) * self.head_dim
        memory = self.group * self.head_dim**2
        self.state_size = DeltaState.size(self.group, self.head_dim, self.head_dim, _CONV_WIDTH)
        self.pages_a_layer = layout.pages_for(_PAGE, self.heads, self.state_size)  # type: ignore[arg-type]
        moved_a_token = 2 * (self.channels + 2 * self.group * self.head_dim)
        # Only a prompt must also write its memories.
        passes = sum(1 if length == 1 else 2 for length in self.query_lens)
        self.bytes = self.heads * (4 * memory * passes + moved_a_token * self.tokens)
        self.flops = 6.0 * self.heads * memory * self.tokens  # a memory is read twice, and updated

    def problem(self) -> Problem:
        floats = layout.floats_a_page(_PAGE)  # type: ignore[arg-type]
        return Problem(jax.devices()[0], jnp.bfloat16, self.head_dim, self.head_dim, floats)

    def inputs(self) -> tuple[Any, ...]:
        lens, each = np.array(self.query_lens, np.int32), self.calls * self.pages_a_layer
        page_ids = np.random.default_rng(0).permutation(len(lens) * each).astype(np.int32)
        table = np.arange(len(lens), dtype=np.int32) * each, page_ids
        positions = 100 + np.arange(len(lens), dtype=np.int32)  # so that some decodes must write
        batch = RaggedBatch(lens, lens + positions, *table, decode_only=bool(lens.max() == 1))  # type: ignore[arg-type]
        # No update is deferred yet, since the reference would not apply it.
        shape = len(lens) * self.calls, self.heads, self.state_size
        states = random_array(0, shape, 0.1).astype(jnp.float32)
        states = states.at[..., -self.group * DEFERRED_LINES * self.head_dim :].set(0)
        pages = jnp.zeros((len(page_ids), *_PAGE.shape[1:]), _PAGE.dtype)
        ids = jnp.asarray(page_ids).reshape(len(states), -1)
        pages = layout.write_states(pages, ids, states, jnp.ones(len(ids), bool))

        conv = random_array(1, (self.heads, self.channels, _CONV_WIDTH), 0.5)
        by_value_head = jnp.zeros((self.heads, self.group))
        gain = jnp.ones((1, self.head_dim), jnp.bfloat16)
        rule = GatedDeltaRule(conv, by_value_head - 3, by_value_head, gain, self.head_dim)
        sizes = self.channels + self.group * self.head_dim, 2 * self.group
        inputs = [
            tuple(random_array(2 + call, (self.tokens, self.heads, size)) for size in sizes)
            for call in range(self.calls)
        ]
        return pages, rule, inputs, jax.device_put(batch)

    def program(self, run: Run, calls: int, *inputs: Any) -> list[Any]:
        (pages, rule, tokens, batch), outputs, layer = inputs, [], jax.jit(run)
        for call in range(calls):
            rows = StateRows(batch, jnp.int32(call * self.pages_a_layer), batch.query_lens > 0)
            read, pages = layer(rule, tokens[call], pages, rows)
            outputs.append(read)
        return [*outputs, pages]

    def call(self, *inputs: Any) -> Call:
        _, rule, _, batch = inputs
        return call_of(rule, self.tokens, batch)

    def tile_settings(self, backend: str) -> TileSettings:
        from atom_jax.kernels.recurrence.triton_head import Tiles

        if backend != "triton":
            return {}
        if max(self.query_lens) == 1:
            return one_change_each(Tiles(), decode_warps=[2, 8], rows_a_warp=[16])
        return one_change_each(
            Tiles(), chunk=[32], scanning_warps=[16], stages=[1], convolved_rows=[32]
        )


def cases(small: bool) -> list[Case]:
    if small:
        return [DeltaRule("mixed", [1, 1, 20], heads=2, head_dim=16)]
    return [
        *(DeltaRule(f"decode {rows}", [1] * rows) for rows in (1, 16, 128)),
        DeltaRule("mixed 128 + 896", [1] * 128 + [896]),
        DeltaRule("prefill 4 x 2,048", [2048] * 4),
        DeltaRule("prefill 1 x 8,192", [8192]),
    ]
