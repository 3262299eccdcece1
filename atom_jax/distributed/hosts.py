"""Joining the hosts of one model, and the messages between them."""

import contextlib
import logging
import time
from collections.abc import Iterator
from typing import Any

import jax

from atom_jax.config import HostOptions
from atom_jax.distributed.rendezvous import JOIN_SECONDS, meet
from atom_jax.distributed.transport import HostLostError, Transport
from atom_jax.runner.memory import Budget

logger = logging.getLogger("atom_jax")

_transport: Transport | None = None


def _connected(coordinator_address: str | None = None) -> Transport:
    global _transport
    _transport = _transport or Transport(coordinator_address)
    return _transport


def join(options: HostOptions) -> None:
    """Start JAX's distributed runtime, unless the user has or there is one host."""
    address, count, rank = options.coordinator_address, options.nnodes or 1, options.node_rank
    if jax.distributed.is_initialized():
        found = jax.process_count(), jax.process_index()
        if options.nnodes not in (None, found[0]) or rank not in (None, found[1]):
            raise ValueError(
                f"JAX is already process {found[1]} of {found[0]}. Leave out nnodes and node_rank."
            )
    elif count > 1:
        if address is None or rank is None:
            raise ValueError(
                "With nnodes, pass each host its node_rank, and all the same coordinator_address: "
                "HOST:PORT of the host with rank 0."
            )
        logger.info("Waiting up to %d s for %d hosts to meet at %s.", JOIN_SECONDS, count, address)
        meet(address, count, rank)
        jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
        jax.distributed.initialize(
            address,
            count,
            rank,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
            initialization_timeout=JOIN_SECONDS,
        )
    elif address is not None:
        raise ValueError("coordinator_address is for several hosts. Pass nnodes, or leave it out.")
    if (count > 1 or address) and jax.process_count() > 1:
        _connected(address)  # now, so that a host whose model fails to load is noticed


class Channel:
    """Messages in order, from the first host to all others, or from another to the first.

    Every host must make its channels in the same order.
    """

    def __init__(self) -> None:
        self.transport, self.rank = _connected(), jax.process_index()
        self.leads, self._number = self.rank == 0, next(self.transport.numbers)

    def send(self, message: Any) -> None:
        self.transport.send(self._number, message)

    def receive(self, rank: int = 0) -> Any:
        return self.transport.receive(self._number, rank)

    @contextlib.contextmanager
    def in_lockstep(self) -> Iterator[None]:
        """Guard a block that all hosts must run alike.

        After an error in here, the hosts no longer run the same programs.
        """
        transport = self.transport
        transport.steps_under_way += self.leads
        try:
            if self.leads:
                transport.check()
            yield
        except BaseException as error:
            time.sleep(0.2)  # if a lost host is the cause, the report of it is on its way
            peer_is_gone = transport.gone is not None
            transport.fail(
                transport.gone or f"A step failed with {error!r}. Start every host again."
            )
            if peer_is_gone and not isinstance(error, HostLostError):
                raise HostLostError(transport.gone) from error
            raise
        finally:
            transport.steps_under_way -= self.leads


def from_all(value: Any) -> list[Any]:
    """Gather every host's value, by rank. All hosts must call this."""
    channel = Channel()
    if not channel.leads:
        channel.send(value)
        return channel.receive()
    values = [value, *map(channel.receive, range(1, jax.process_count()))]
    channel.send(values)
    return values


def least_budget(own: Budget | None) -> Budget | None:
    """The smallest of the hosts' budgets for the KV pool. All hosts must call this."""
    return min(filter(None, from_all(own)), key=lambda budget: budget.pages, default=None)
