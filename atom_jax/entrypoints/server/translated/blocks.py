"""A chat reply as blocks of reasoning, text and calls, each closed before the next opens."""

import abc
import bisect
import dataclasses

from atom_jax.engine.request_state import RequestState
from atom_jax.entrypoints.server import logprobs, protocol
from atom_jax.entrypoints.server.chat import MessageReader, new_call_id
from atom_jax.entrypoints.server.transport import ApiError, Json
from atom_jax.outputs import CompletionOutput, RequestOutput
from atom_jax.text.cursor import Kind
from atom_jax.text.deltas import Piece
from atom_jax.text.detokenizer import Detokenizer
from atom_jax.text.markup import Markup


@dataclasses.dataclass
class Block:
    index: int
    kind: Kind  # REASONING, CONTENT or CALL
    name: str = ""  # a call's
    call_id: str = ""
    text: str = ""  # of a call, its arguments
    logprobs: list[Json] = dataclasses.field(default_factory=list)
    is_cut: bool = False  # the reply ended inside it


@dataclasses.dataclass(frozen=True)
class PreparedChat:
    """A chat that is ready to run."""

    model: str
    request: protocol.Chat
    state: RequestState
    markup: Markup


class _TokenFinder:
    """Finds the tokens of each piece of a reply. One that spans two belongs to the first."""

    def __init__(self, state: RequestState) -> None:
        assert state.decoder is not None  # a chat has a tokenizer
        self._text = Detokenizer(state.decoder, state.prompt.token_ids, state.options)
        self._starts: list[int] = []  # in characters
        self._num_taken = 0

    def take(self, piece: Piece, completion: CompletionOutput) -> slice:
        starts = self._starts
        starts += logprobs.offsets(completion.token_ids[len(starts) :], self._text)
        # The piece may begin inside a token, or with a character that takes several.
        first_start = starts[bisect.bisect_right(starts, piece.start) - 1]
        first = max(bisect.bisect_left(starts, first_start), self._num_taken)
        self._num_taken = max(bisect.bisect_left(starts, piece.end), first)
        return slice(first, self._num_taken)


class BlockWriter(abc.ABC):
    """Turns the engine's results into one API's events. A whole reply is what they add up to."""

    def __init__(self, chat: PreparedChat) -> None:
        self.chat = chat
        self.blocks: list[Block] = []
        self.reader = MessageReader(chat.markup)
        self.num_reasoning_tokens = 0
        self.has_begun = False
        self._tokens = _TokenFinder(chat.state)

    @abc.abstractmethod
    def on_start(self, output: RequestOutput) -> list[Json]: ...

    @abc.abstractmethod
    def on_open(self, block: Block) -> list[Json]: ...

    @abc.abstractmethod
    def on_text(self, block: Block, text: str, entries: list[Json]) -> list[Json]:
        """The block has gained `text`, whose logprobs are `entries`."""

    @abc.abstractmethod
    def on_close(self, block: Block) -> list[Json]: ...

    @abc.abstractmethod
    def on_end(self, output: RequestOutput) -> list[Json]: ...

    @abc.abstractmethod
    def on_error(self, error: ApiError) -> list[Json]: ...

    @abc.abstractmethod
    def result(self, output: RequestOutput) -> Json:
        """The finished reply, from `self.blocks`."""

    def whole(self, output: RequestOutput) -> Json:
        self.events(output)
        return self.result(output)

    def events(self, output: RequestOutput) -> list[Json]:
        """The events for what is new in `output`."""
        (completion,) = output.outputs
        events = [] if self.has_begun else self.on_start(output)
        self.has_begun = True
        for piece in self.reader.read(completion).pieces:
            events += self._add(piece, completion)
        if not completion.finished():
            return events
        if self.blocks:
            last = self.blocks[-1]
            is_broken_call = last.kind is Kind.CALL and not self.reader.awaits_tools(completion)
            last.is_cut = completion.finish_reason != "stop" or is_broken_call
            events += self.on_close(last)
        return events + self.on_end(output)

    def _add(self, piece: Piece, completion: CompletionOutput) -> list[Json]:
        if piece.kind is Kind.CALL:
            return self._open(Block(len(self.blocks), Kind.CALL, piece.text, new_call_id()))
        if piece.kind is Kind.REASONING:
            tokens = self._tokens.take(piece, completion)
            self.num_reasoning_tokens += tokens.stop - tokens.start
            if not self.chat.request.include_reasoning:
                return []
        kind = Kind.CALL if piece.kind is Kind.ARGUMENTS else piece.kind
        goes_on = self.blocks and self.blocks[-1].kind is kind
        events = [] if goes_on else self._open(Block(len(self.blocks), kind))
        block = self.blocks[-1]
        entries = self._logprobs_of(piece, completion) if kind is Kind.CONTENT else []
        block.text += piece.text
        block.logprobs += entries
        return events + self.on_text(block, piece.text, entries)

    def _open(self, block: Block) -> list[Json]:
        events = self.on_close(self.blocks[-1]) if self.blocks else []
        self.blocks.append(block)
        return events + self.on_open(block)

    def _logprobs_of(self, piece: Piece, completion: CompletionOutput) -> list[Json]:
        if completion.logprobs is None or (decoder := self.chat.state.decoder) is None:
            return []
        tokens, top = self._tokens.take(piece, completion), self.chat.request.top_logprobs
        ids, entries = completion.token_ids[tokens], completion.logprobs[tokens]
        return logprobs.for_chat(ids, entries, top, decoder, as_ids=False)
