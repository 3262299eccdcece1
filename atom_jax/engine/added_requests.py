"""The requests that `add_request` has queued, and what `step` has yet to report of them."""

from collections.abc import Iterable

from atom_jax.engine.output_kinds import Reader
from atom_jax.engine.request_state import RequestState
from atom_jax.outputs import RequestOutput


class AddedRequests:
    """Keeps each change to an added request until it is reported.

    `generate` may run on the same engine meanwhile, and its steps advance these requests too.
    """

    def __init__(self) -> None:
        self.by_id: dict[str, RequestState] = {}  # an id is taken until its end is reported
        self._readers: dict[RequestState, Reader] = {}  # of every request that is still owed
        self._changed: dict[RequestState, Reader] = {}  # of those, the ones to report next

    def __len__(self) -> int:
        return len(self._readers)

    def add(self, request: RequestState) -> None:
        self._readers[request] = Reader(request.options.output_kind)
        self.by_id[request.request_id] = request

    def note_changed(self, requests: Iterable[RequestState]) -> None:
        """Have the next `take_outputs` report those of these requests that were added."""
        if self._readers:
            self._changed |= {
                each: self._readers[each] for each in requests if each in self._readers
            }

    def take_outputs(self) -> list[RequestOutput]:
        """A result for each request that changed. The finished ones are then forgotten."""
        outputs = [reader.read(request.output()) for request, reader in self._changed.items()]
        for request in self._changed:
            if request.finished:
                self._readers.pop(request, None)
                if self.by_id.get(request.request_id) is request:  # an abort frees the id at once
                    del self.by_id[request.request_id]
        self._changed.clear()
        return [output for output in outputs if output is not None]
