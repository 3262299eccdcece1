"""Validated engine options."""

import dataclasses
import logging
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from atom_jax.checks import (
    check_choice,
    check_counts,
    check_switches,
    is_count,
    is_integer,
    refuse_unknown,
)
from atom_jax.speculative_config import (
    ATOM_OPTIONS,
    SpeculativeConfig,
    from_atom_options,
    parse_speculative_config,
)

if TYPE_CHECKING:  # importing transformers takes seconds
    from transformers import PreTrainedTokenizerBase

Tokenizer: TypeAlias = "PreTrainedTokenizerBase"

logger = logging.getLogger("atom_jax")

_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
_DTYPES = ("auto", "bfloat16", "float16", "float32")
_LOAD_FORMATS = ("auto", "safetensors", "pt", "bitsandbytes", "dummy")
_QUANTIZATIONS = ("fp8", "bitsandbytes", "int8", "int4", "nf4", "fp4")
_CALIBRATED = ("awq", "gptq", "compressed-tensors", "mxfp4")
_KV_CACHE_DTYPES = ("auto", "fp8", "fp8_e4m3")
_MOOT_UNDER_XLA = ("disable_custom_all_reduce", "compilation_config", "max_seq_len_to_capture")


def dtype_name(dtype: Any) -> str:
    """The canonical name of a dtype given as text or as a JAX, NumPy or PyTorch type."""
    name = getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")
    name = _DTYPE_ALIASES.get(name, name)
    check_choice("dtype", name, _DTYPES)
    return name


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """Where a model comes from, and in which form."""

    dtype: str = "auto"
    load_format: str = "auto"
    quantization: str | None = None
    revision: str | None = None
    tokenizer: str | os.PathLike[str] | None = None
    skip_tokenizer_init: bool = False
    hf_overrides: Mapping[str, Any] | None = None
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", dtype_name(self.dtype))
        check_choice("load_format", self.load_format, _LOAD_FORMATS)
        wanted = self.quantization
        if self.load_format == "bitsandbytes":  # older vLLM needed both
            if wanted not in (None, "bitsandbytes"):
                raise ValueError(f"quantization={wanted!r} contradicts load_format: pass one.")
            wanted = "bitsandbytes"
        if wanted is not None:
            wanted = str(wanted).lower().removesuffix("_marlin")  # vLLM's name for its kernel
            check_choice("quantization", wanted, (*_QUANTIZATIONS, *_CALIBRATED))
            object.__setattr__(self, "quantization", wanted)
        if not isinstance(self.hf_overrides, Mapping | None):
            raise TypeError("hf_overrides must be a dict of config.json fields and their values")
        if self.skip_tokenizer_init and self.tokenizer is not None:
            raise ValueError("Pass either tokenizer or skip_tokenizer_init=True, not both.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ParallelOptions:
    """Which devices a model lies on, and how."""

    data_parallel_size: int | None = None
    pipeline_parallel_size: int | None = None
    tensor_parallel_size: int | None = None
    mesh: Any = None
    rules: str | Mapping[str, Any] | None = None
    pipeline_layers: Sequence[int] | None = None
    enable_expert_parallel: bool | None = None

    def __post_init__(self) -> None:
        if self.enable_expert_parallel is not None:
            check_switches(enable_expert_parallel=self.enable_expert_parallel)
        check_counts(**self._given_sizes)
        if self.mesh is not None and self.sizes != (1, 1, 1):
            raise ValueError("Pass either a mesh or the parallel sizes, which make one.")
        counts = self.pipeline_layers
        if counts is not None and not (isinstance(counts, Sequence) and all(map(is_count, counts))):
            raise ValueError(
                f"pipeline_layers must list each stage's layers, such as [15, 13]; got {counts!r}"
            )

    @property
    def _given_sizes(self) -> dict[str, int | None]:
        return {name: size for name, size in vars(self).items() if name.endswith("_size")}

    @property
    def sizes(self) -> tuple[int, ...]:
        """Data, pipeline and tensor."""
        return tuple(int(size or 1) for size in self._given_sizes.values())

    @property
    def names_devices(self) -> bool:
        return self.mesh is not None or any(self._given_sizes.values())


@dataclasses.dataclass(frozen=True, kw_only=True)
class HostOptions:
    """This process's place among those that run one model."""

    nnodes: int | None = None
    node_rank: int | None = None
    coordinator_address: str | None = None

    def __post_init__(self) -> None:
        check_counts(nnodes=self.nnodes)
        rank, address = self.node_rank, self.coordinator_address
        if rank is not None and not (is_integer(rank) and 0 <= rank < (self.nnodes or 1)):
            raise ValueError(
                f"node_rank must be from 0 to below nnodes ({self.nnodes or 1}); got {rank!r}"
            )
        host, _, port = str(address).rpartition(":")
        if address is not None and not (host and port.isdecimal() and 0 < int(port) < 65536):
            raise ValueError(f"coordinator_address must be HOST:PORT; got {address!r}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """How a loaded model is run. `None` leaves the choice to the device and the model."""

    gpu_memory_utilization: float = 0.9
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    max_logprobs: int = 20
    block_size: int = 16
    kv_cache_dtype: str = "auto"
    num_gpu_blocks_override: int | None = None
    enable_prefix_caching: bool = True
    enable_chunked_prefill: bool = True
    async_scheduling: bool = True
    attention_backend: str = "auto"
    kernel_backends: Mapping[str, str] = dataclasses.field(default_factory=dict)
    disable_cascade_attn: bool = False
    enable_command_buffers: bool = True
    prefetch_weights: bool | None = None
    num_scheduler_steps: int | None = None
    speculative_config: SpeculativeConfig | None = None
    enable_lora: bool = False
    max_loras: int = 1
    max_lora_rank: int = 16
    max_cpu_loras: int = 32
    batch_invariant: bool | None = None
    logprobs_mode: str = "raw_logprobs"
    runner: str = "auto"  # vLLM must be told; here an engine does all that its checkpoint can
    enable_sleep_mode: bool = True  # vLLM must be told; here any engine can sleep
    reorder_offline: bool = True
    scheduling_policy: str | Callable[..., Any] = "fcfs"
    enforce_eager: bool | None = None
    level: int = 3
    seed: int = 0

    def __post_init__(self) -> None:
        speculation = parse_speculative_config(self.speculative_config)
        object.__setattr__(self, "speculative_config", speculation)
        share = self.gpu_memory_utilization
        if not isinstance(share, numbers.Real) or not 0 < float(share) <= 1:
            raise ValueError(f"gpu_memory_utilization must be above 0 and at most 1; got {share!r}")
        for name in (
            "max_model_len",
            "max_num_seqs",
            "max_num_batched_tokens",
            "max_logprobs",
            "block_size",
            "num_gpu_blocks_override",
            "num_scheduler_steps",
            "max_loras",
            "max_lora_rank",
            "max_cpu_loras",
        ):
            check_counts(**{name: getattr(self, name)})
        for name in (
            "enable_prefix_caching",
            "enable_chunked_prefill",
            "async_scheduling",
            "disable_cascade_attn",
            "enable_command_buffers",
            "reorder_offline",
            "enable_lora",
            "enable_sleep_mode",
        ):
            check_switches(**{name: getattr(self, name)})
        if self.prefetch_weights is not None:
            check_switches(prefetch_weights=self.prefetch_weights)
        check_choice("kv_cache_dtype", self.kv_cache_dtype, _KV_CACHE_DTYPES)
        check_choice("runner", self.runner, ("auto", "generate", "pooling"))
        check_choice("logprobs_mode", self.logprobs_mode, ("raw_logprobs", "processed_logprobs"))
        if speculation and self.logprobs_mode != "raw_logprobs":
            raise ValueError("Steps with drafts give raw logprobs only. Leave out logprobs_mode.")
        if not isinstance(self.kernel_backends, Mapping):
            raise TypeError("kernel_backends must be a dict, such as {'linear': 'xla'}")
        if "attention" in self.kernel_backends and self.attention_backend != "auto":
            raise ValueError(
                "attention_backend and kernel_backends both name attention's: pass one."
            )
        if self.level not in (0, 1, 2, 3):
            raise ValueError(f"level must be 0, 1, 2 or 3; got {self.level!r}")
        if not is_integer(self.seed):
            raise TypeError(f"seed must be an integer; got {self.seed!r}")

    def compiles_at_startup(self, by_default: bool) -> bool:
        wanted = by_default if self.enforce_eager is None else not self.enforce_eager
        return wanted and self.level > 0


class Options(NamedTuple):
    loading: LoadOptions
    parallel: ParallelOptions
    hosts: HostOptions
    running: EngineOptions


_GROUPS = {
    group: [field.name for field in dataclasses.fields(group)]
    for group in Options.__annotations__.values()
}
OPTION_NAMES = (
    *(name for names in _GROUPS.values() for name in names),
    *_MOOT_UNDER_XLA,
    *ATOM_OPTIONS,
    "kv_cache_block_size",
)


def parse_options(given: Mapping[str, Any]) -> Options:
    """Split the keywords of `LLM(...)`. As in vLLM, `None` stands for the default."""
    refuse_unknown(given, OPTION_NAMES, "engine option")
    options = {name: value for name, value in given.items() if value is not None}

    if (size := options.get("kv_cache_block_size")) is not None:  # noqa: SIM102
        if options.setdefault("block_size", size) != size:
            raise ValueError("block_size and kv_cache_block_size are one option: pass one.")
    if speculation := from_atom_options(options):
        options["speculative_config"] = speculation
    if moot := [name for name in _MOOT_UNDER_XLA if name in options]:
        logger.warning("No effect under XLA: %s.", ", ".join(moot))
    return Options._make(
        group(**{name: options[name] for name in names if name in options})
        for group, names in _GROUPS.items()
    )
