"""Matmuls and lookups on a mesh. The rules decide what is gathered before and summed after."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int

from atom_jax.kernels import Kernels
from atom_jax.kernels.backends import lazily
from atom_jax.kernels.experts import experts
from atom_jax.kernels.experts.gradient import differentiable_experts
from atom_jax.kernels.fixed_order import settled, total
from atom_jax.kernels.linear import LINEAR, Problem, linear
from atom_jax.kernels.linear.gradient import differentiable_linear
from atom_jax.kernels.linear.xla import finish
from atom_jax.kernels.norm import Norm
from atom_jax.kernels.quantized import Matrix, Quantized
from atom_jax.kernels.routing import Routes, Scores, choose_experts
from atom_jax.models.dispatch import by_all_to_all
from atom_jax.sharding import Axes, Split

Names = tuple[str, ...]  # of mesh axes
Rows = Float[Array, "tokens embed"]


def _spec(*parts: Names) -> PartitionSpec:
    return PartitionSpec(*(names or None for names in parts))


def _matrix_spec(matrix: Matrix, *parts: Names) -> Any:
    if not isinstance(matrix, Quantized):
        return _spec(*parts)
    return jax.tree.map(lambda _, axes: _spec(*axes), matrix, matrix.label(parts))


def _inputs_for(matrix: Matrix, x: Array, split_over: Names) -> Array:
    """A device's part of a matrix that is sorted by group has inputs from all over."""
    scattered = isinstance(matrix, Quantized) and matrix.order is not None and split_over
    return lax.all_gather(x, split_over, axis=x.ndim - 1, tiled=True) if scattered else x


def _sum(partial: Array, over: Names, scattered: Names) -> Array:
    """Along the `scattered` axes, each device keeps only its share of the rows."""
    if scattered:
        partial = lax.psum_scatter(partial, scattered, tiled=True)
    others = tuple(name for name in over if name not in scattered)
    return lax.psum(partial, others) if others else partial


class Experts(NamedTuple):
    """The experts of a mixture. Each is `down(activation(up(x)))`."""

    up: Float[Array, "experts *halves mlp embed"] | Quantized
    down: Float[Array, "experts embed mlp"] | Quantized
    # The name of one that the kernels have, or a function of `up`'s outputs with their biases.
    activation: str | Callable[[Array], Array]
    gated: bool = False
    biases: tuple[Float[Array, "experts mlp"], Float[Array, "experts embed"]] | None = None


def _bias_of(biases: Float[Array, "experts size"], chosen: Array) -> Array:
    """Zeros for an expert that lies on another device."""
    return biases.at[chosen].get(mode="fill", fill_value=0, wrap_negative_indices=False)


@dataclasses.dataclass(frozen=True)
class Ops:
    """How the layers compute: with which kernels, and split how."""

    kernels: Kernels
    split: Split = Split()  # noqa: RUF009

    def linear(
        self,
        x: Float[Array, "... inputs"],
        kernel: Matrix,
        axes: Axes,
        *,
        split_tokens: bool = True,
        norm: Norm | None = None,
        bias: Float[Array, "*outputs"] | None = None,
        activation: str | None = None,
        gated: bool = False,
        residual: Array | None = None,
        out_dtype: jnp.dtype | None = None,
    ) -> Array:
        """The `linear` op on each device's part of `kernel`, whose logical axes are `axes`.

        Without `split_tokens`, only a differentiable pass's data parallelism splits the rows.
        """
        run = functools.partial(
            differentiable_linear if self.kernels.differentiable else linear,
            out_dtype=out_dtype,
            backend=self.kernels.linear,
            device=self.kernels.device,
        )
        whole_op = functools.partial(run, activation=activation, gated=gated)
        split = self.split
        if split.mesh is None:
            prefetch = self.kernels.prefetch
            return whole_op(x, kernel, norm=norm, bias=bias, residual=residual, prefetch=prefetch)

        # A matrix that is stored split along "embed" is gathered for use.
        *outputs, summed = split.assign(tuple(None if a == "embed" else a for a in axes))
        rows = split.rows(len(x), "tokens" if split_tokens else "batch")
        tokens, taken = split.mesh_axes(rows), {n for names in (*outputs, summed) for n in names}
        kept = tuple(name for name in tokens if name not in taken)
        scattered = tuple(name for name in tokens if name in summed)
        if norm is not None and summed:  # a device has only a part of each row
            x, norm = norm(x), None
        elif norm is not None and kept != tokens:  # each device does its own, before the gather
            x, norm = split.constrain(norm(x), rows), None

        def local(
            x: Array, kernel: Matrix, norm: Norm | None, bias: Array | None, residual: Array | None
        ) -> Array:
            if not summed:
                return whole_op(x, kernel, norm=norm, bias=bias, residual=residual)
            y = _sum(run(_inputs_for(kernel, x, summed), kernel), summed, scattered)
            return finish(
                y,
                bias=bias,
                activation=activation,
                gated=gated,
                residual=residual,
                out_dtype=y.dtype,
            )

        between = [()] * (x.ndim - 2)
        result = _spec(kept + scattered, *between, *outputs[gated:])
        matrix = _matrix_spec(kernel, *outputs, summed)
        given = _spec(kept, *between, summed), matrix, _spec(), _spec(*outputs), result
        return split.on_shards(local, given, result)(x, kernel, norm, bias, residual)

    def normed(self, x: Rows, norm: Norm, residual: Rows | None) -> Rows:
        """`residual + norm(x)`, by the kernel with which `linear` would norm its inputs."""
        kernels = self.kernels
        problem = Problem(kernels.device or jax.devices()[0], x.dtype, None)
        has_kernel = LINEAR.choose(kernels.linear, problem).name in ("mosaic", "triton")
        if has_kernel and not (kernels.differentiable or self.split.mesh):
            return lazily("linear.triton_norm", "normed")(x, norm, residual)
        return norm(x) if residual is None else residual + norm(x)

    def choose_experts(self, scores: Scores, count: int, renormalise: bool) -> Routes:
        """The `routing` op, on a device's own tokens."""
        kernels = self.kernels
        backend = "xla" if kernels.differentiable or kernels.batch_invariant else kernels.routing
        return choose_experts(
            scores, count=count, renormalise=renormalise, backend=backend, device=kernels.device
        )

    def mixture(
        self,
        x: Float[Array, "tokens embed"],
        by_token: tuple[Array | None, ...],
        route: Partial,
        mlps: Experts,
    ) -> Float[Array, "tokens embed"]:
        """The sum of each token's experts, with the shares and choices of `route(*by_token)`.

        A device runs its own experts, or its part of each, on all the tokens that chose them.
        It has every token, unless the rule for "dispatch" sends it only those.
        """
        split, (up, down, activation, gated, biases) = self.split, mlps
        run = functools.partial(
            differentiable_experts if self.kernels.differentiable else experts,
            backend=self.kernels.experts,
            device=self.kernels.device,
        )
        each, inner = split.assign(("experts", "mlp"))
        tokens = split.mesh_axes(split.rows(len(x)))
        dispatches = bool(tokens and split.mesh_axes("dispatch"))
        summed = inner if dispatches else each + inner
        kept = tuple(name for name in tokens if name not in summed)
        scattered = tuple(name for name in tokens if name in summed)

        def own_experts(
            up: Matrix, down: Matrix, biases: Any, x: Array, shares: Array, chosen: Array
        ) -> Array:
            if each:
                chosen -= lax.axis_index(each) * up.shape[0]
            run_up = functools.partial(run, x[:, None], up, chosen, zeros_elsewhere=False)
            if isinstance(activation, str):
                hidden = run_up(activation=activation, gated=gated)
            else:
                hidden = run_up().astype(jnp.float32)
                hidden += _bias_of(biases[0], chosen) if biases else 0
                hidden = activation(hidden).astype(x.dtype)
            results = run(_inputs_for(down, hidden, inner), down, chosen)
            if biases:  # only one of the devices that share an expert adds it
                results += _bias_of(biases[1], chosen) * (not inner or lax.axis_index(inner) == 0)
            weighted = settled(results) * settled(shares)[..., None]
            return settled(total(weighted, axis=1)[:, 0].astype(x.dtype))

        def local(
            x: Array, by_token: Any, route: Partial, up: Matrix, down: Matrix, biases: Any
        ) -> Array:
            shares, chosen = route(*by_token)
            mix = functools.partial(own_experts, up, down, biases)
            if dispatches:
                mixed = by_all_to_all(mix, x, shares, chosen, up.shape[0], each)
            else:
                mixed = mix(x, shares, chosen)
            return _sum(mixed, summed, scattered)

        halves = [()] * gated
        matrices = _matrix_spec(up, each, *halves, inner, ()), _matrix_spec(down, each, (), inner)
        bias_specs = biases and (_spec(each, inner), _spec(each))
        given = _spec(kept), _spec(kept), _spec(), *matrices, bias_specs
        result = _spec(kept + scattered)
        return split.on_shards(local, given, result)(x, by_token, route, up, down, biases)

    def lookup(
        self, table: Float[Array, "entries embed"], axes: Axes, ids: Int[Array, "..."]
    ) -> Float[Array, "... embed"]:
        """The rows of an embedding table, whose logical axes are `axes`.

        Left to XLA, a split of the tokens would spread back into the arithmetic on their ids.
        """
        if (split := self.split).mesh is None:
            return table[ids]
        _, entries, width = split.assign(("batch", *axes))
        kept = split.mesh_axes("batch")
        scattered = tuple(name for name in split.mesh_axes("tokens") if name in entries)

        def local(table: Array, ids: Array) -> Array:
            if not entries:
                return table[ids]
            ours = ids - lax.axis_index(entries) * len(table)
            inside = (ours >= 0) & (ours < len(table))
            return _sum(jnp.where(inside[:, None], table[ours], 0), entries, scattered)

        found = split.on_shards(
            local, (_spec(entries, width), _spec(kept)), _spec(kept + scattered, width)
        )
        return split.constrain(found(table, ids), "tokens")
