"""Each engine behind the two calls that a benchmark makes."""

import os
from typing import Any

from atom_jax.research.throughput import OfflineLLM
from atom_jax.research.workloads import Workload

Task = dict[str, Any]  # what every engine is asked to do, as the report records it

# The engine options that describe the job and not our implementation, so that vLLM gets them too.
_SHARED_OPTIONS = (
    "dtype",
    "load_format",
    "quantization",
    "kv_cache_dtype",
    "revision",
    "hf_overrides",
    "trust_remote_code",
    "gpu_memory_utilization",
    "max_model_len",
    "max_num_seqs",
    "enable_prefix_caching",
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "data_parallel_size",
    "enable_expert_parallel",
    "speculative_config",
)
_TRANSFORMERS_BATCH = 32
_BEYOND_TRANSFORMERS = {"n", "logprobs", "prompt_logprobs", "frequency_penalty"}


class AtomJax(OfflineLLM):
    def __init__(self, task: Task) -> None:
        import atom_jax

        llm = atom_jax.LLM(task["model"], skip_tokenizer_init=True, **task["options"])
        super().__init__(llm, atom_jax.SamplingParams)
        device, *_ = self.llm.params.weights["embed"]["tokens"].devices()
        self.facts = {
            "device": device.device_kind,
            "dtype": str(self.llm.params.dtype),
            "attention_backend": self.llm.attention_backend,
            "kv_cache_tokens": self.llm.kv_cache_tokens,
        }


class Vllm(OfflineLLM):
    def __init__(self, task: Task) -> None:
        os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1")
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        import vllm

        options = task["options"]
        shared = {name: options[name] for name in _SHARED_OPTIONS if name in options}
        # With some drafters vLLM refuses to be told this. Left alone, it does so wherever it can.
        if "speculative_config" not in shared:
            shared["async_scheduling"] = True
        if spreads_routing := task["has_experts"] and shared.get("load_format") == "dummy":
            shared["worker_extension_cls"] = "atom_jax.entrypoints.bench.vllm_worker.RandomWeights"
        llm = vllm.LLM(
            model=task["model"], skip_tokenizer_init=True, **shared | task["vllm_options"]
        )
        super().__init__(llm, vllm.SamplingParams)
        if spreads_routing:
            self.llm.collective_rpc("spread_routing")
        cache = self.llm.llm_engine.vllm_config.cache_config
        self.facts = {"kv_cache_tokens": cache.num_gpu_blocks * cache.block_size}


class Transformers:
    """transformers' `generate` on left-padded batches, each run to its longest output."""

    def __init__(self, task: Task) -> None:
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM

        model, options = task["model"], task["options"]
        source = {k: options[k] for k in ("revision", "trust_remote_code") if k in options}
        config = AutoConfig.from_pretrained(model, **source, **options.get("hf_overrides", {}))
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        dtype = getattr(torch, options["dtype"])
        if options.get("load_format") == "dummy":
            with torch.device(self.device):
                self.model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
        else:
            loaded = AutoModelForCausalLM.from_pretrained(
                model, config=config, dtype=dtype, **source
            )
            self.model = loaded.to(self.device)
        self.model.generation_config.eos_token_id = None
        self.facts = {"device": self.device, "batch_size": _TRANSFORMERS_BATCH}

    def empty_cache(self) -> None:
        """Do nothing: transformers keeps no cache between calls."""

    def run(self, workload: Workload) -> list[int]:
        import torch

        sampling: dict[str, Any] = {"do_sample": False}
        if workload.sampling["temperature"]:
            sampling = {"do_sample": True, "top_k": 0, **workload.sampling}
        if missing := sorted(workload.sampling.keys() & _BEYOND_TRANSFORMERS):
            raise ValueError(f"This workload needs {missing[0]}. Run it without this peer.")
        produced = []
        for start in range(0, len(workload.prompts), _TRANSFORMERS_BATCH):
            batch = slice(start, start + _TRANSFORMERS_BATCH)
            prompts, lengths = workload.prompts[batch], workload.output_lens[batch]
            width = max(map(len, prompts))
            ids = torch.tensor([[-1] * (width - len(p)) + p for p in prompts], device=self.device)
            tokens = self.model.generate(
                ids.clamp(min=0),
                attention_mask=(ids >= 0).long(),
                max_new_tokens=max(lengths),
                pad_token_id=0,
                **sampling,
            ).cpu()
            produced += [min(length, tokens.shape[1] - width) for length in lengths]
        return produced


# Name: the class, and the packages that it needs and whose versions are reported.
CONTENDERS: dict[str, tuple[Any, tuple[str, ...]]] = {
    "atom_jax": (AtomJax, ("atom_jax", "jax", "flax")),
    "vllm": (Vllm, ("vllm", "torch")),
    "transformers": (Transformers, ("transformers", "torch")),
}
