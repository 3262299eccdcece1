"""The names and arguments that programs rely on, and what importing the package does."""

import inspect
import os
import subprocess
import sys

import pytest

import atom_jax
from atom_jax import SamplingParams


def test_the_public_surface():
    def arguments(function):
        return " ".join(inspect.signature(function).parameters)

    assert " ".join(atom_jax.__all__) == (
        "COMPILER_OPTIONS LLM RULES Adapter "
        "AsyncEngineArgs AsyncEngineDeadError AsyncLLM AsyncLLMEngine BatchActor BatchSummary "
        "BeamSearchParams CheckpointError CompletionOutput EngineArgs "
        "GuidedDecodingParams GuidedDecodingRequest HostLostError Intervention "
        "LLMEngine LoRARequest LogitsProcessor Logprob OfflineChat Params "
        "PoolingOutput PoolingParams PoolingRequestOutput "
        "Quantized RequestMetrics RequestOutput RequestOutputKind "
        "SamplingParams StructuredOutputsParams TextPrompt TokensPrompt "
        "WeightsDonatedError dequantize "
        "destroy_distributed_environment destroy_model_parallel forward generate init_lora "
        "load load_drafter load_lora merge_lora pack pack_rollouts plan "
        "profile quantize rank_plans record register_attention_backend register_backend "
        "register_model register_schema release run_batch save save_lora score score_packed shard "
        "simulate unembed with_architecture"
    )
    assert " ".join(name for name in dir(atom_jax.AsyncLLMEngine) if name[0] != "_") == (
        "abort abort_all_requests check_health dead_error errored from_engine_args generate "
        "get_tokenizer is_paused is_sleeping pause_generation reset_prefix_cache "
        "resume_generation shutdown sleep start_profile stop_profile update_params wake_up"
    )
    assert arguments(atom_jax.StructuredOutputsParams) == (
        "json regex choice grammar json_object whitespace_pattern disable_any_whitespace"
    )
    assert all(hasattr(atom_jax, name) for name in atom_jax.__all__)
    assert " ".join(name for name in dir(atom_jax.LLM) if name[0] != "_") == (
        "abort_request add_request attention_backend beam_search chat classify close embed encode "
        "follow from_engine_args generate get_default_sampling_params get_metrics "
        "get_num_unfinished_requests get_tokenizer has_unfinished_requests is_sleeping "
        "kv_cache_tokens llm_engine max_model_len model_config params reset_prefix_cache reward "
        "score sleep start_profile step stop_profile update_params wake_up"
    )
    sizes = "tensor_parallel_size pipeline_parallel_size data_parallel_size context_parallel_size"
    layers = "pipeline_layers enable_expert_parallel"
    step = "card interconnect batch context prompt_tokens options"
    assert arguments(atom_jax.load) == (
        "model dtype load_format quantization revision tokenizer skip_tokenizer_init hf_overrides "
        "trust_remote_code tokenizer_revision download_dir hf_token "
        f"use_tqdm mesh rules {sizes} {layers}"
    )
    assert arguments(atom_jax.shard) == f"params mesh rules {sizes} {layers}"
    assert arguments(atom_jax.quantize) == "params scheme group_size"
    assert arguments(atom_jax.Quantized) == "codes scales zeros order kind"
    assert arguments(atom_jax.save) == "params folder format hf_overrides"
    assert arguments(atom_jax.plan) == f"model mesh rules {step}"
    assert arguments(atom_jax.rank_plans) == f"model devices {step}"
    assert " ".join(atom_jax.research.__all__) == (
        "CARDS INTERCONNECTS Card CostModel Interconnect Packed Ranking Recording Run Scores "
        "ShardingPlan Step TraceRequest activation_gradients harvest "
        "pack plan profile rank_plans read_trace record score "
        "score_packed simulate"
    )
    scoring = "temperature remat chunk_size adapter entropies dtype kernel_backends batch_invariant"
    scoring += " capture interventions"
    assert arguments(atom_jax.score) == f"params prompts completions {scoring}"
    assert arguments(atom_jax.score_packed) == f"params packed {scoring}"
    assert arguments(atom_jax.pack) == "params prompts completions length width num_tokens"
    for engine in (atom_jax.LLM, atom_jax.AsyncLLMEngine):
        assert arguments(engine.update_params) == "self params copy recompute"
    assert arguments(atom_jax.Intervention) == "point layers function args"
    assert arguments(atom_jax.simulate) == "trace policy cost_model options"
    assert arguments(atom_jax.research.CostModel) == "model card options"
    assert arguments(atom_jax.research.Step) == "decodes context_tokens chunks shared_tokens"
    assert (
        arguments(atom_jax.research.TraceRequest) == "arrival prompt output_tokens priority blocks"
    )
    rows = "column template chat system chat_template_kwargs json_schema sampling_params prefix"
    assert arguments(atom_jax.run_batch) == (
        f"data model output {rows} delimiter encoding sheet quotes escape_formulas overwrite "
        "restart ray ray_address ray_workers use_tqdm options"
    )
    assert arguments(atom_jax.BatchActor) == f"model {rows} index_column options"
    assert (
        arguments(atom_jax.BatchSummary)
        == "rows failed truncated completion_tokens resumed skipped escaped"
    )
    assert arguments(atom_jax.OfflineChat.infer) == "self messages max_completion_tokens"
    assert (
        arguments(atom_jax.OfflineChat.batch_infer) == "self conversations max_tokens json_template"
    )
    assert arguments(atom_jax.generate) == (
        "params prompts sampling_params use_tqdm attention_backend kernel_backends "
        f"speculative_config adapter logprobs_mode batch_invariant {sizes} sampling_fields"
    )
    assert arguments(SamplingParams) == (
        "n temperature top_p top_k min_p seed presence_penalty frequency_penalty "
        "repetition_penalty max_tokens min_tokens stop stop_strings stop_token_ids ignore_eos "
        "include_stop_str_in_output logprobs prompt_logprobs prompt_logprob_start "
        "logit_bias allowed_token_ids "
        "detokenize skip_special_tokens structured_outputs guided_decoding capture "
        "interventions logits_processors bad_words thinking_token_budget truncate_prompt_tokens "
        "output_kind spaces_between_special_tokens"
    )


@pytest.mark.parametrize(
    ("preset", "expected"),
    [({}, "false 0.9600"), ({"XLA_CLIENT_MEM_FRACTION": ".5"}, "None .5")],
)
def test_importing_starts_no_backend_and_respects_memory_settings(preset, expected):
    script = """
import os, sys, atom_jax
late = "transformers torch fastapi starlette llguidance matplotlib pandas pyarrow openpyxl ray"
assert not set(late.split()) & set(sys.modules)
print(*map(os.getenv, ("XLA_PYTHON_CLIENT_PREALLOCATE", "XLA_CLIENT_MEM_FRACTION")))
"""
    clean = {name: value for name, value in os.environ.items() if not name.startswith("XLA_")}
    env = clean | preset | {"JAX_PLATFORMS": "nonesuch"}  # starting a backend would raise
    assert (
        subprocess.check_output([sys.executable, "-c", script], env=env, text=True).strip()
        == expected
    )
