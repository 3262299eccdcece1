"""Every engine option, stated once.

To add one, add a field. It is then a keyword of `LLM` and a flag of every command, and
`python -m atom_jax.config.reference` writes its row in docs/engine.md. If vLLM has the name, take
it out of `compat/tables.py`.
"""

# ruff: noqa: RUF009  (`option` returns a field)

import dataclasses
import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from atom_jax.checks import is_integer
from atom_jax.config import kinds
from atom_jax.config.kinds import COUNT, PATH, SWITCH, TEXT, Kind, OptionGroup, one_of, option
from atom_jax.speculative_config import SpeculativeConfig, parse_speculative_config

_QUANTIZATION = one_of(
    *("fp8", "bitsandbytes", "int8", "int4", "nf4", "fp4"),
    *("awq", "gptq", "compressed-tensors", "mxfp4"),  # these need a calibrated checkpoint
    spelled=lambda value: str(value).lower().removesuffix("_marlin"),  # vLLM's name for its kernel
)
_GENERATION_FIELDS = kinds.dict_of(
    *("temperature", "top_p", "top_k", "min_p", "max_new_tokens", "skip_special_tokens"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)


class HubAccess(NamedTuple):
    """Where the Hub's files are kept, and as whom they are fetched, as its client names them."""

    cache_dir: str | None = None
    token: str | bool | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoadOptions(OptionGroup):
    """Where a model comes from, and in which form."""

    dtype: str = option(
        "auto",
        kinds.DTYPE,
        "The type to compute in. `auto` is float32 on a CPU, and a 16-bit type on a GPU",
    )
    load_format: str = option(
        "auto",
        one_of("auto", "safetensors", "pt", "bitsandbytes", "dummy"),
        "The files to read. `dummy` draws random weights, and needs only a config",
    )
    quantization: str | None = option(
        None,
        _QUANTIZATION,
        "The weights' [format](quantization.md)",
        shown="The checkpoint's",
        alias="-q",
    )
    revision: str | None = option(None, TEXT, "A branch, tag or commit on the Hub")
    tokenizer: str | os.PathLike[str] | None = option(
        None, PATH, "The Hub id or folder of another tokenizer"
    )
    tokenizer_revision: str | None = option(
        None, TEXT, "The tokenizer's branch, tag or commit", shown="`revision`, for the model's own"
    )
    skip_tokenizer_init: bool = option(False, SWITCH, "Work on token ids only")
    hf_overrides: Any = option(
        None,
        kinds.DICT_OR_FUNCTION,
        "Fields of `config.json` to replace; in Python, also a function that edits transformers' "
        "config",
    )
    trust_remote_code: bool = option(
        False, SWITCH, "Let the config and the tokenizer run the model's own code"
    )
    download_dir: str | os.PathLike[str] | None = option(
        None, PATH, "Where the Hub's files are kept", shown="Hugging Face's cache"
    )
    hf_token: str | bool | None = option(
        None, kinds.TOKEN, "The token for the Hub", shown="`HF_TOKEN`, or the stored login"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.load_format == "bitsandbytes":  # older vLLM needed both
            if (wanted := self.quantization) not in (None, "bitsandbytes"):
                raise ValueError(f"quantization={wanted!r} contradicts load_format: pass one.")
            object.__setattr__(self, "quantization", "bitsandbytes")
        if self.skip_tokenizer_init and (self.tokenizer or self.tokenizer_revision):
            raise ValueError("Pass either tokenizer or skip_tokenizer_init=True, not both.")

    @property
    def hub(self) -> HubAccess:
        folder = os.path.expanduser(self.download_dir) if self.download_dir else None
        return HubAccess(folder, None if self.hf_token == "" else self.hf_token)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ParallelOptions(OptionGroup):
    """Which devices a model lies on, and how."""

    data_parallel_size: int | None = option(
        None, COUNT, "Replicas of the model", shown="1", alias="-dp"
    )
    pipeline_parallel_size: int | None = option(
        None, COUNT, "Stages, each with a range of the layers", shown="1", alias="-pp"
    )
    tensor_parallel_size: int | None = option(
        None, COUNT, "Devices that share each layer", shown="1", alias="-tp"
    )
    context_parallel_size: int | None = option(
        None,
        COUNT,
        "Devices that share [each sequence's pages](sharding.md#long-contexts)",
        shown="1",
        alias="-cp",
    )
    mesh: Any = option(
        None,
        kinds.unchecked(json.loads),
        "A [mesh](sharding.md#options), or its axes and their sizes, in place of the four sizes",
    )
    rules: str | Mapping[str, Any] | None = option(
        None,
        kinds.unchecked(kinds.name_or_json),
        "`megatron`, `sequence-parallel`, `weight-gathered`, `all-to-all`, or "
        "[your own table](sharding.md#options)",
        shown='`"megatron"`',
    )
    pipeline_layers: Sequence[int] | None = option(
        None, kinds.COUNTS, "Each stage's layers; as a flag, such as `15,13`", shown="Even"
    )
    enable_expert_parallel: bool | None = option(
        None, SWITCH, "Give each tensor-parallel device whole experts", shown="`False`"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mesh is not None and max(self.sizes) > 1:
            raise ValueError("Pass either a mesh or the parallel sizes, which make one.")

    @property
    def _given_sizes(self) -> tuple[int | None, ...]:
        return (
            self.data_parallel_size,
            self.pipeline_parallel_size,
            self.context_parallel_size,
            self.tensor_parallel_size,
        )

    @property
    def sizes(self) -> tuple[int, ...]:
        """Data, pipeline, context and tensor."""
        return tuple(size or 1 for size in self._given_sizes)

    @property
    def names_devices(self) -> bool:
        return self.mesh is not None or any(self._given_sizes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class HostOptions(OptionGroup):
    """This process's place among those that run one model."""

    nnodes: int | None = option(
        None, COUNT, "[Hosts](sharding.md#several-hosts) that run this model together", shown="1"
    )
    node_rank: int | None = option(
        None, kinds.unchecked(int), "This host's place among them; 0 takes the requests"
    )
    coordinator_address: str | None = option(
        None, kinds.ADDRESS, "`HOST:PORT` of the host with rank 0"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        rank, hosts = self.node_rank, self.nnodes or 1
        if rank is not None and not (is_integer(rank) and 0 <= rank < hosts):
            raise ValueError(f"node_rank must be from 0 to below nnodes ({hosts}); got {rank!r}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineOptions(OptionGroup):
    """How a loaded model is run. `None` leaves the choice to the device and the model."""

    # Sizes
    gpu_memory_utilization: float = option(
        0.9, kinds.SHARE, "Share of the GPU for weights, activations and KV pages"
    )
    kv_cache_memory_bytes: int | None = option(
        None, COUNT, "The pool's size on each device, in place of `gpu_memory_utilization`"
    )
    num_gpu_blocks_override: int | None = option(None, COUNT, "The same in pages")
    max_model_len: int | None = option(
        None,
        kinds.COUNT_OR_AUTO,
        "Longest prompt plus output. A pool that holds less is an error; but if this is -1 or left "
        "out, it is lowered to fit, with a log line",
        shown="The model's context",
    )
    max_num_seqs: int | None = option(
        None, COUNT, "Sequences in a step, never more than its tokens", shown="256; 64 on a CPU"
    )
    max_num_batched_tokens: int | None = option(
        None, COUNT, "Tokens in a step", shown="8,192; 512 on a CPU"
    )
    block_size: int = option(16, COUNT, "Tokens in a page")
    kv_cache_dtype: str = option(
        "auto",
        one_of("auto", "fp8", "fp8_e4m3"),
        "The model's dtype, or [FP8](quantization.md#the-fp8-cache)",
    )

    # Scheduling
    enable_prefix_caching: bool = option(True, SWITCH, "Share the pages of equal prefixes")
    enable_chunked_prefill: bool = option(True, SWITCH, "Split prompts over steps")
    async_scheduling: bool = option(True, SWITCH, "Run the host one step ahead of the device")
    num_scheduler_steps: int | None = option(
        None,
        COUNT,
        "Decode steps in one launch, at any batch size. It is one step if it prefills or has "
        "drafts, or if a sequence has [a mask](sampling.md#masks) or [hooks](probes.md)",
        shown="On a GPU with no pipeline, 4 for under 4 GiB of weights, and for up to 8 sequences "
        "of a mixture or of a model under 12 GiB; else 1",
    )
    scheduling_policy: str | Callable[..., Any] = option(
        "fcfs",
        kinds.unchecked(str),
        "`fcfs`, `priority`, `longest-cached-prefix`, or in Python "
        "[a function](simulation.md#policies)",
    )
    reorder_offline: bool = option(
        True,
        SWITCH,
        "Start the longest requests first, and [pace the others](engine.md#order-and-pace)",
    )

    # Kernels and compiling
    attention_backend: str = option(
        "auto", TEXT, "`auto`, `mosaic`, `triton`, `xla` or [your own](kernels.md#your-own)"
    )
    kernel_backends: Mapping[str, str] = option(
        {}, kinds.DICT, "The backend of [each op](kernels.md), such as `linear`"
    )
    kernel_tuning: str | os.PathLike[str] | Mapping[str, Any] | None = option(
        None,
        kinds.instance_of(str | os.PathLike | Mapping, "a report, or the path of one", str),
        "A report of `atom-jax ablate`, whose [best tiles](ablations.md#tuning) are used",
    )
    disable_cascade_attn: bool = option(
        False, SWITCH, "Read shared pages for each sequence, not once for the group"
    )
    enable_command_buffers: bool = option(True, SWITCH, "On a GPU, launch a step as a CUDA graph")
    prefetch_weights: bool | None = option(
        None,
        SWITCH,
        "In steps of up to 32 tokens, each matmul "
        "[starts reading early](kernels.md#a-decode-step-on-hopper)",
        shown="On one Hopper GPU, for dense, unquantised layers of 200 MiB or more",
    )
    batch_invariant: bool | None = option(
        None,
        SWITCH,
        "Give a request [the same bits](training.md#the-same-bits) in any batch",
        shown="`False`",
    )
    enforce_eager: bool | None = option(
        None,
        SWITCH,
        "Compile each bucket at first use. Otherwise all compile at start-up, which on a CPU takes "
        "minutes",
        shown="`True` for an `LLM` on a CPU, else `False`",
    )
    level: int = option(
        3,
        kinds.such_that(lambda value: value in (0, 1, 2, 3), "0, 1, 2 or 3", int),
        "From 0 to 3, as in ATOM. 0 is the same as `enforce_eager`",
    )

    # Sampling
    seed: int = option(0, kinds.INTEGER, "Seeds the requests that have none")
    max_logprobs: int = option(
        20,
        kinds.COUNT_OR_ALL,
        "Most [alternatives](sampling.md#logprobs) that a request may ask for; -1 is no limit",
    )
    logprobs_mode: str = option(
        "raw_logprobs",
        one_of("raw_logprobs", "processed_logprobs"),
        "The model's own logprobs, or [those that tokens are drawn by](training.md#the-loop)",
    )
    generation_config: str | os.PathLike[str] = option(
        "auto",
        PATH,
        "Where the [sampling defaults](sampling.md#defaults) come from: `auto` for the checkpoint, "
        "`vllm` for nowhere, or a folder with a `generation_config.json`",
    )
    override_generation_config: Mapping[str, Any] = option(
        {}, _GENERATION_FIELDS, "Sampling defaults that replace those, such as `temperature`"
    )
    reasoning_config: Mapping[str, str] = option(
        {},
        kinds.dict_of("reasoning_start_str", "reasoning_end_str"),
        "`reasoning_start_str` and `reasoning_end_str`, for "
        "[a thinking budget](sampling.md#thinking-budget)",
        shown="The chat template's tags",
    )
    speculative_config: SpeculativeConfig | None = option(
        None,
        Kind(lambda _, given: parse_speculative_config(given), json.loads),
        "The method, model and length of [speculative decoding](speculation.md)",
    )

    # Adapters
    enable_lora: bool = option(False, SWITCH, "Let requests name [an adapter](lora.md#serving)")
    max_loras: int = option(1, COUNT, "Different adapters in a step")
    max_lora_rank: int = option(16, COUNT, "Highest rank of an adapter")
    max_cpu_loras: int = option(32, COUNT, "Adapters kept in the host's memory")

    # Reporting
    served_model_name: Sequence[str] | None = option(
        None,
        kinds.NAMES,
        "The names that a server answers to. The first labels replies and metrics",
        shown="The model's",
    )
    disable_log_stats: bool = option(False, SWITCH, "Report no [metrics](engine.md#metrics)")
    use_tqdm_on_load: bool = option(True, SWITCH, "Show a progress bar while the weights load")
    profiler_config: Mapping[str, Any] = option(
        {},
        kinds.dict_of("profiler", "torch_profiler_dir"),
        "`torch_profiler_dir` is where [`start_profile`](engine.md#profiling) writes JAX's trace",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.speculative_config and self.logprobs_mode != "raw_logprobs":
            raise ValueError("Steps with drafts give raw logprobs only. Leave out logprobs_mode.")
        if "attention" in self.kernel_backends and self.attention_backend != "auto":
            raise ValueError(
                "attention_backend and kernel_backends both name attention's: pass one."
            )

    def compiles_at_startup(self, by_default: bool) -> bool:
        wanted = by_default if self.enforce_eager is None else not self.enforce_eager
        return wanted and self.level > 0
