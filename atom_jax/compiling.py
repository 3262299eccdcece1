"""The options that XLA compiles our programs with, and the sizes that share a program."""

# For `jax.jit(compiler_options=)`: all matmuls go to cuBLAS, untuned. XLA's own GPU matmuls are
# slower at a model's sizes, and tuning them takes most of a compilation, and device memory.
COMPILER_OPTIONS = {
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_autotune_level": 0,
    # To merge two matmuls of one input, XLA would copy both matrices at every call.
    "xla_gpu_dot_merger_threshold_mb": 0,
}
"""The XLA options that the engine compiles with, for a training step of your own on a GPU.

Example:
    step = jax.jit(step, compiler_options=atom_jax.COMPILER_OPTIONS)
"""


def power_of_two(count: int) -> int:
    """The least one that is no smaller than `count`."""
    return 1 << max(count - 1, 0).bit_length()
