"""`Sampler`: the stages after a step's plain draw, which only some requests need."""

from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array, Int

from atom_jax.kernels.draw import Logits
from atom_jax.runner import programs
from atom_jax.runner.hooks import LogitsHooks
from atom_jax.runner.inputs import PackedStep
from atom_jax.runner.spec import RunnerSpec
from atom_jax.runner.speculation import step as drafted_step
from atom_jax.runner.speculation.proposer import Launch
from atom_jax.runner.speculation.speculator import DraftedStep
from atom_jax.runner.state import Stage, Zeros
from atom_jax.sampling import draw, penalties
from atom_jax.sampling import metadata as sampling
from atom_jax.sampling.draw import Logprobs
from atom_jax.sampling.metadata import HostMetadata
from atom_jax.scheduler import Admission

Masks = Int[np.ndarray, "rows words"]  # a bit for each token that a row's grammar allows


class Sampler:
    """Launches logits processors, grammars, penalties and logprobs, on a runner's last stage."""

    def __init__(self, spec: RunnerSpec, stage: Stage, launch: Launch, zeros: Zeros) -> None:
        self._spec, self._stage, self._launch, self._zeros = spec, stage, launch, zeros
        self._masks: dict[int, Array] = {}  # the latest of each height
        self._seen: penalties.PenaltyState | None = None

    @property
    def arrays(self) -> list[Array]:
        """All that it keeps on the device."""
        return jax.tree.leaves([self._masks, self._seen])

    def admit(self, admitted: Sequence[Admission]) -> None:
        """Set up the penalties of new sequences."""
        penalised = [
            (admission.slot, admission.request, admission.tokens)
            for admission in admitted
            if sampling.adjusts_logits(admission.request.sampling)
        ]
        slots, vocab_size = self._spec.max_num_seqs, self._spec.config.vocab_size
        for entries in penalties.pack_entries(penalised, slots, vocab_size):
            self.write_penalty_state(entries)

    def write_penalty_state(self, entries: PackedStep) -> None:
        self._seen = self._launch(penalties.enter, self._penalty_state(), entries)

    def finish(
        self, logits: Logits, metadata: HostMetadata, masks: Masks | None, hooks: LogitsHooks | None
    ) -> Logprobs | None:
        """Finish a step without drafts. Its tokens go into the stage's `last_tokens`."""
        stage, adjusted = self._stage, logits
        if metadata["adjusts_logits"].any():
            self._seen, stage.last_tokens, adjusted = self._launch(
                programs.adjust_and_sample,
                logits,
                self._upload(masks, len(metadata)),
                self._penalty_state(),
                stage.state.lengths,
                stage.last_tokens,
                sampling.pack(metadata),
                model=stage.model,
                hooks=hooks,
            )
        if (top := self._alternatives(metadata)) is None:
            return None
        if self._spec.processed_logprobs:
            given = adjusted, stage.state.lengths, sampling.pack(metadata)
            logits = self._launch(programs.as_drawn, *given, model=stage.model)
        slots = metadata["slot"].copy()
        static = {"top": top, "batch_invariant": self._spec.kernels.batch_invariant}
        return self._launch(draw.logprobs, logits, stage.last_tokens, slots, **static)

    def finish_drafted(
        self, drafted: DraftedStep, metadata: HostMetadata, masks: Masks | None
    ) -> tuple[Array, Logprobs | None]:
        """Finish a step with drafts, and return its result. `masks` has a row for each token."""
        stage, verified = self._stage, drafted.verified
        if metadata["adjusts_logits"].any():
            self._seen, lengths, stage.last_tokens, verified = self._launch(
                drafted_step.adjust_and_verify,
                drafted.logits,
                self._upload(masks, drafted.bucket.tokens),
                self._penalty_state(),
                stage.state.lengths,
                stage.last_tokens,
                verified.drafts,
                drafted.packed,
                model=stage.model,
                bucket=drafted.bucket,
            )
            stage.state = stage.state._replace(lengths=lengths)
        if (top := self._alternatives(metadata)) is None:
            return verified.result, None
        given = drafted.logits, verified.drawn
        return verified.result, self._launch(drafted_step.verified_logprobs, *given, top=top)

    def _alternatives(self, metadata: HostMetadata) -> int | None:
        """The width of the logprobs' program, of which there are two; `None` if no row asks."""
        most = int(metadata["logprobs"].max())
        return None if most < 0 else self._spec.max_logprobs if most else 0

    def _penalty_state(self) -> penalties.PenaltyState:
        if self._seen is None:  # it is large, and most jobs never need it
            shape = self._spec.max_num_seqs, self._spec.config.vocab_size
            whole = self._stage.whole
            self._seen = penalties.PenaltyState(
                marks=self._zeros(shape, np.int32, whole),
                bias=self._zeros(shape, np.float32, whole),
            )
        return self._seen

    def _upload(self, masks: Masks | None, rows: int) -> Array:
        """The masks on the device. Without any, any array of their shape will do."""
        shape, whole = (rows, draw.mask_words(self._spec.config.vocab_size)), self._stage.whole
        if masks is not None:  # `device_put` would stop to compare the hosts' values
            self._masks[rows] = jax.make_array_from_callback(
                shape, whole, lambda _: masks[:, : shape[1]], masks.dtype
            )
        elif rows not in self._masks:
            self._masks[rows] = self._zeros(shape, np.int32, whole)
        return self._masks[rows]
