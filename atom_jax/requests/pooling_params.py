"""`PoolingParams`: what to make of a prompt's pooled hidden states."""

import dataclasses

from atom_jax.checks import check_counts, check_switches


@dataclasses.dataclass(frozen=True)
class PoolingParams:
    """The options of `embed` and `classify`.

    Attributes:
        dimensions: Keep only the first so many numbers, as a Matryoshka model allows.
        normalize: Whether to scale the result to length 1. By default the checkpoint decides.
        use_activation: `False` gives a classifier's logits. For `embed` it is `normalize`.
    """

    dimensions: int | None = None
    normalize: bool | None = None
    use_activation: bool | None = None

    def __post_init__(self) -> None:
        check_counts(dimensions=self.dimensions)
        for name in ("normalize", "use_activation"):
            if getattr(self, name) is not None:
                check_switches(**{name: getattr(self, name)})
