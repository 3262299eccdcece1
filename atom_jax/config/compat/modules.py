"""vLLM's import paths, such as `atom_jax.lora.request`. They are made here, and have no files."""

import functools
import importlib.machinery
import importlib.util
import sys
import types
from typing import Any

from atom_jax.config.compat import keywords, names, tables

# Each module of vLLM's, and the names that programs take from it.
PATHS = {
    "config": "CompilationConfig PoolerConfig ProfilerConfig ReasoningConfig",
    "distributed": "cleanup_dist_env_and_memory destroy_distributed_environment "
    "destroy_model_parallel",
    "distributed.parallel_state": "cleanup_dist_env_and_memory destroy_distributed_environment "
    "destroy_model_parallel",
    "engine.arg_utils": "AsyncEngineArgs EngineArgs",
    "engine.async_llm_engine": "AsyncEngineArgs AsyncEngineDeadError AsyncLLMEngine",
    "engine.llm_engine": "LLMEngine",
    "entrypoints.llm": "LLM",
    "inputs": "EmbedsPrompt PromptType TextPrompt TokensPrompt",
    "inputs.data": "EmbedsPrompt PromptType TextPrompt TokensPrompt",
    "logprobs": "Logprob",
    "lora.request": "LoRARequest",
    "model_executor.guided_decoding.guided_fields": "GuidedDecodingRequest",
    "outputs": "ClassificationOutput ClassificationRequestOutput EmbeddingOutput "
    "EmbeddingRequestOutput ScoringOutput ScoringRequestOutput",
    "pooling_params": "PoolingParams",
    "sampling_params": "BeamSearchParams GuidedDecodingParams RequestOutputKind SamplingParams "
    "StructuredOutputsParams",
    "sequence": "Logprob",
    "utils": "FlexibleArgumentParser random_uuid",
    "utils.argparse_utils": "FlexibleArgumentParser",
    "utils.print_utils": "print_embeddings",
    "v1.engine.async_llm": "AsyncLLM",
    "v1.engine.exceptions": "EngineDeadError",
    "v1.engine.llm_engine": "LLMEngine",
    "v1.metrics.reader": "Counter Gauge Histogram Metric Vector",
}
_POOLED = "Classification", "Embedding", "Scoring"


def install(package_name: str) -> None:
    """Add vLLM's paths to the package, once it has imported its own names."""
    package = sys.modules[package_name]
    known = vars(names) | vars(package.engine.metrics) | vars(package)
    known |= {f"{kind}Config": dict for kind in ("Compilation", "Pooler", "Profiler", "Reasoning")}
    known |= {f"{kind}Output": package.PoolingOutput for kind in _POOLED}
    known |= {f"{kind}RequestOutput": package.PoolingRequestOutput for kind in _POOLED}
    known["EngineDeadError"] = package.AsyncEngineDeadError
    for path, wanted in PATHS.items():
        module = functools.reduce(_submodule, path.split("."), package)
        vars(module).update({name: known[name] for name in wanted.split()})
    vars(package).update({name: known[name] for name in ["PromptType", *PATHS["outputs"].split()]})
    for name, (moot, advice) in tables.FIELDS.items():
        _take_other_keywords(known[name], moot.split(), advice)


def _submodule(parent: types.ModuleType, name: str) -> types.ModuleType:
    """The package's own module of this name, or else an empty one."""
    path = f"{parent.__name__}.{name}"
    if path not in sys.modules:
        spec = importlib.machinery.ModuleSpec(path, None, is_package=True)
        sys.modules[path] = importlib.util.module_from_spec(spec)
        setattr(parent, name, sys.modules[path])
    return sys.modules[path]


def _take_other_keywords(cls: Any, moot: list[str], advice: dict[str, str]) -> None:
    """Have a class accept or explain the fields that only vLLM's class of that name has."""
    init, others = cls.__init__, {*moot, *advice}

    @functools.wraps(init)
    def wrapper(self: Any, *args: Any, **fields: Any) -> None:
        if not others.isdisjoint(fields):
            fields = keywords.drop_others(fields, moot, advice)
        init(self, *args, **fields)

    cls.__init__ = wrapper
