"""Weights that stay in the host's memory, for tables of which a step reads only a few rows.

The memory is pinned, so a GPU's kernels can read it over the bus. JAX is shown it as an ordinary
array on that GPU, which works under `jit` and `grad` as one in its own `pinned_host` does not.
"""

import contextlib
import ctypes
import weakref
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from atom_jax.models import paths
from atom_jax.models.config import ModelConfig
from atom_jax.models.graph import graph_of
from atom_jax.sharding import Layout

_PORTABLE_AND_MAPPED = 3  # the flags of `cuMemHostAlloc`
_DLPACK_CUDA, _DLPACK_BFLOAT = 2, 4


def kept_on_the_host(config: ModelConfig, layout: Layout, platform: str) -> set[paths.Path]:
    """The weights that take none of a device's memory. A mesh splits them like any other."""
    if platform == "cpu" or layout.mesh is not None:
        return set()
    specs = paths.by_path(graph_of(config).weight_specs)
    return {path for path, spec in specs.items() if spec.on_host}


class _DLTensor(ctypes.Structure):
    """The first fields of DLPack's description of an array."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


class _OnTheGpu:
    """Offers pinned memory through DLPack as a GPU's. NumPy's capsule keeps the memory alive."""

    def __init__(self, pinned: np.ndarray, device: Any) -> None:
        self._pinned, self._place = pinned, (_DLPACK_CUDA, device.local_hardware_id)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._place

    def __dlpack__(self, **_: object) -> Any:
        is_bfloat16 = self._pinned.dtype == jnp.bfloat16  # which NumPy does not export
        capsule = (self._pinned.view(np.uint16) if is_bfloat16 else self._pinned).__dlpack__()
        signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        address_in = signature(("PyCapsule_GetPointer", ctypes.pythonapi))
        tensor = _DLTensor.from_address(address_in(capsule, b"dltensor"))
        tensor.device_type, tensor.device_id = self._place
        tensor.type_code = _DLPACK_BFLOAT if is_bfloat16 else tensor.type_code
        return capsule


@contextlib.contextmanager
def cuda_driver(device: Any) -> Iterator[ctypes.CDLL]:
    """CUDA's driver, in the context that JAX has on this device. Raises `OSError` without one."""
    cuda, handle, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_void_p()
    failed = cuda.cuDeviceGet(ctypes.byref(handle), device.local_hardware_id)
    if failed or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), handle):
        raise OSError(f"CUDA's driver does not know {device}.")
    cuda.cuCtxPushCurrent_v2(context)
    try:
        yield cuda
    finally:
        cuda.cuCtxPopCurrent_v2(ctypes.byref(context))
        cuda.cuDevicePrimaryCtxRelease_v2(handle)


def _free(address: ctypes.c_void_p, device: Any) -> None:
    with cuda_driver(device) as cuda:
        cuda.cuMemFreeHost(address)


def pinned_for(device: Any, weight: jax.Array) -> jax.Array:
    """A copy of the weight in the host's memory, as an array of that GPU."""
    address, size = ctypes.c_void_p(), ctypes.c_size_t(weight.nbytes)
    with cuda_driver(device) as cuda:
        if cuda.cuMemHostAlloc(ctypes.byref(address), size, _PORTABLE_AND_MAPPED):
            raise MemoryError(
                f"The host cannot pin {weight.nbytes / 2**30:.1f} GiB for a table. Free some of "
                "its memory, or split the model with tensor_parallel_size."
            )
    memory = (ctypes.c_uint8 * weight.nbytes).from_address(address.value or 0)
    weakref.finalize(memory, _free, address, device).atexit = False
    pinned = np.frombuffer(memoryview(memory), weight.dtype).reshape(weight.shape)
    pinned[...] = weight
    return jax.dlpack.from_dlpack(_OnTheGpu(pinned, device), device=device)
