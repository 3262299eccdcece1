"""How the delta rule's kernels for few tokens are launched: a program for each value head."""

from collections.abc import Callable

import jax
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from atom_jax.kernels.recurrence.layout import Outputs
from atom_jax.kernels.recurrence.lines import Lines
from atom_jax.kernels.recurrence.triton_convolution import Convolved
from atom_jax.kernels.recurrence.triton_head import Head, Step
from atom_jax.kernels.triton_call import Ref, own_rows, triton_call


def for_each_value_head(
    body: Callable[[Head, Array, Ref, Ref], None],
    name: str,
    step: Step,
    convolved: Convolved,
    lines: Lines,
    warps: int,
) -> tuple[Outputs, Lines]:
    """Run `body(head, value_head, queries_and_keys, values)` for every sequence.

    It updates the values and the states in place.
    """
    _, heads, group, _ = step.sizes

    def kernel(_values: Ref, _lines: Ref, step: Step, queries_and_keys: Ref, *outputs: Ref) -> None:
        values, lines = outputs
        seq, index = own_rows(1, axis=1).sum(), pl.program_id(0)
        head = Head(step, lines, seq, lax.div(index, group))
        body(head, lax.rem(index, group), queries_and_keys, values)

    return triton_call(
        kernel,
        [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in (convolved.values, lines)],
        name=name,
        grid=(heads * group, len(step.runs.starts)),
        warps=warps,
        aliases={0: 0, 1: 1},
    )(convolved.values, lines, step, convolved.queries_and_keys)
