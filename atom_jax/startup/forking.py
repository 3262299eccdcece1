"""Noticing a fork. JAX's threads do not survive one, and the child would wait for them for ever."""

import os

import jax

_jax_ran_before_fork = False
_is_forked = False


def is_forked() -> bool:
    """Whether this process was forked from one in which JAX had started."""
    return _is_forked


def check_not_forked() -> None:
    if _is_forked:
        raise RuntimeError(
            "This process was forked after JAX had started, and JAX cannot run in it. Start "
            "workers with multiprocessing.get_context('spawn') and load the model in each, or "
            "pass all the prompts to one call of generate, which batches them."
        )


def _jax_has_started() -> bool:
    """JAX has no public query that leaves it unstarted, but it locks this setting as it starts."""
    count = jax.config.values["jax_num_cpu_devices"]
    try:
        jax.config.update("jax_num_cpu_devices", count + 1)
    except RuntimeError:
        return True
    jax.config.update("jax_num_cpu_devices", count)
    return False


def _before_fork() -> None:
    global _jax_ran_before_fork
    _jax_ran_before_fork = _jax_has_started()


def _in_child() -> None:
    global _is_forked
    _is_forked = _jax_ran_before_fork


if os.name == "posix":
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
