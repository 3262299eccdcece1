"""Paged, continuously batched LLM inference in JAX."""

from atom_jax.checkpoints import CheckpointError, load, load_drafter, load_lora, save, save_lora
from atom_jax.compiling import COMPILER_OPTIONS
from atom_jax.config.compat.modules import install as _install_vllm_paths
from atom_jax.config.compat.names import (
    AsyncEngineArgs,
    EngineArgs,
    TextPrompt,
    TokensPrompt,
    destroy_distributed_environment,
    destroy_model_parallel,
)
from atom_jax.engine import (
    LLM,
    AsyncEngineDeadError,
    AsyncLLMEngine,
    HostLostError,
    LLMEngine,
    WeightsDonatedError,
    generate,
    release,
)
from atom_jax.engine import AsyncLLMEngine as AsyncLLM
from atom_jax.entrypoints.batch import BatchActor, BatchSummary, run_batch
from atom_jax.entrypoints.offline_chat import OfflineChat, register_schema
from atom_jax.hooks import Intervention, LogitsProcessor
from atom_jax.kernels import register_attention_backend, register_backend
from atom_jax.kernels.quantized import Quantized
from atom_jax.models import (
    Params,
    dequantize,
    quantize,
    register_model,
    shard,
    with_architecture,
)
from atom_jax.models.adapter import Adapter, init_lora, merge_lora
from atom_jax.outputs import (
    CompletionOutput,
    Logprob,
    PoolingOutput,
    PoolingRequestOutput,
    RequestMetrics,
    RequestOutput,
)
from atom_jax.requests import (
    BeamSearchParams,
    GuidedDecodingParams,
    GuidedDecodingRequest,
    LoRARequest,
    PoolingParams,
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
)
from atom_jax.research import plan, profile, rank_plans, record, simulate
from atom_jax.sharding import RULES
from atom_jax.startup import cache_quick_compilations as _cache_quick_compilations
from atom_jax.startup import take_over_memory_management as _take_over_memory_management
from atom_jax.training import forward, pack, pack_rollouts, score, score_packed, unembed

__version__ = "0.1.0"

__all__ = [
    "COMPILER_OPTIONS",
    "LLM",
    "RULES",
    "Adapter",
    "AsyncEngineArgs",
    "AsyncEngineDeadError",
    "AsyncLLM",
    "AsyncLLMEngine",
    "BatchActor",
    "BatchSummary",
    "BeamSearchParams",
    "CheckpointError",
    "CompletionOutput",
    "EngineArgs",
    "GuidedDecodingParams",
    "GuidedDecodingRequest",
    "HostLostError",
    "Intervention",
    "LLMEngine",
    "LoRARequest",
    "LogitsProcessor",
    "Logprob",
    "OfflineChat",
    "Params",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "Quantized",
    "RequestMetrics",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "WeightsDonatedError",
    "dequantize",
    "destroy_distributed_environment",
    "destroy_model_parallel",
    "forward",
    "generate",
    "init_lora",
    "load",
    "load_drafter",
    "load_lora",
    "merge_lora",
    "pack",
    "pack_rollouts",
    "plan",
    "profile",
    "quantize",
    "rank_plans",
    "record",
    "register_attention_backend",
    "register_backend",
    "register_model",
    "register_schema",
    "release",
    "run_batch",
    "save",
    "save_lora",
    "score",
    "score_packed",
    "shard",
    "simulate",
    "unembed",
    "with_architecture",
]

_take_over_memory_management()
_cache_quick_compilations()
_install_vllm_paths(__name__)
