"""The shapes of `flash_attention`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from atom_jax.kernels.flash_attention.op import AttentionProblem, Problem
from atom_jax.kernels.packing import PAGE_SIZE, Packing
from atom_jax.kernels.paged_attention import AttentionVariant
from atom_jax.research.ablation.case import Case, Run
from atom_jax.research.ablation.timing import random_array


@dataclasses.dataclass
class FlashAttention(Case):
    """Attention and its gradient, for a group of completions that share a prompt."""

    completions: int
    prompt: int  # a multiple of 16
    length: int  # of each completion
    kv_heads: int = 8
    group: int = 4
    head_dim: int = 128
    op = "flash_attention"
    calls = 2

    def __post_init__(self) -> None:
        self.name = f"{self.completions} x ({self.prompt:,} + {self.length:,})"
        self.tokens = self.prompt + self.completions * self.length
        self.bytes = 8 * self.tokens * self.kv_heads * (self.group + 1) * self.head_dim
        pairs = self.prompt**2 / 2
        pairs += self.completions * self.length * (self.prompt + self.length / 2)
        matmuls = 2 + 5  # forwards, and in the gradient
        self.flops = matmuls * 2 * pairs * self.kv_heads * self.group * self.head_dim

    def problem(self) -> Problem:
        attention = AttentionProblem(jax.devices()[0], jnp.bfloat16, self.head_dim, PAGE_SIZE)
        return Problem(attention, self.tokens, self.completions)

    def inputs(self) -> tuple[Any, ...]:
        followers = [(self.length, self.prompt, 0)] * (self.completions - 1)
        sequences = jnp.array([(self.prompt + self.length, 0, 0), *followers])
        counts, skipped, leaders = sequences.T
        packing = Packing.of(counts, skipped, leaders, self.tokens, self.prompt + self.length)
        shapes = [(self.tokens, self.kv_heads, n, self.head_dim) for n in (self.group, 2)]
        layers = [[random_array(seed, shape) for shape in shapes] for seed in range(self.calls)]
        return layers, packing

    def program(self, run: Run, calls: int, *inputs: Any) -> list[Any]:
        (layers, packing), variant = inputs, AttentionVariant(self.head_dim**-0.5)

        @jax.jit
        def with_gradient(queries: jax.Array, keys_values: jax.Array) -> Any:
            out, backward = jax.vjp(
                lambda *both: run(*both, packing, variant), queries, keys_values
            )
            return out, backward(out)

        return [with_gradient(*layer) for layer in layers[:calls]]


def cases(small: bool) -> list[Case]:
    if small:
        return [FlashAttention(2, 16, 8, kv_heads=1, head_dim=16)]
    shapes = (8, 512, 512), (8, 2048, 512), (8, 512, 3584), (1, 512, 15872)
    return [FlashAttention(*shape) for shape in shapes]
