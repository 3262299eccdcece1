"""The fields that each format's tools write in a `quantization_config`.

Each one listed is read by its format, or does not bear on the weights' values: it tells how they
were calibrated, which kernel to use, or what the stored tensors show anyway. Any other is refused.
"""

from collections.abc import Collection

from atom_jax.checkpoints.formats.base import Settings

_WHICH_MODULES = {
    "block_name_to_quantize",
    "ignored_layers",
    "lm_head",
    "module_name_preceding_first_block",
    "modules_in_block_to_quantize",
    "modules_to_convert",
    "modules_to_not_convert",
}
# Of transformers, Optimum, AutoGPTQ and GPTQModel.
_CALIBRATION = {
    *("act_group_aware", "batch_size", "cache_block_outputs", "damp_auto_increment"),
    *("damp_percent", "dataset", "meta", "model_file_base_name", "model_name_or_path"),
    *("model_seqlen", "mse", "pad_token_id", "static_groups", "tokenizer", "true_sequential"),
}
# AutoRound writes GPTQ and AWQ checkpoints, and its own settings with them.
_AUTO_ROUND = {
    *("amp", "autoround_version", "data_type", "enable_minmax_tuning", "enable_norm_bias_tuning"),
    *("enable_quanted_input", "gradient_accumulate_steps", "iters", "low_gpu_mem_usage", "lr"),
    *("minmax_lr", "nsamples", "provider", "quant_block_list", "scale_dtype", "seqlen"),
    *("to_quant_block_names", "train_bs"),
}
_KERNELS = {
    *("backend", "disable_exllama", "do_fuse", "exllama_config", "fuse_max_seq_len"),
    *("max_input_length", "modules_to_fuse", "use_cuda_fp16", "use_exllama"),
}
_SHAPE = {"bits", "desc_act", "group_size", "sym"}
# GPTQModel writes these whatever the format.
_GPTQMODEL = _SHAPE | {"checkpoint_format", "dynamic", "format", "meta", "method", "pack_dtype"}
_INTEGERS = _GPTQMODEL | _WHICH_MODULES | _CALIBRATION | _AUTO_ROUND | _KERNELS

TOP_LEVEL = {
    "gptq": _INTEGERS | {"is_marlin_format"},
    "awq": _INTEGERS | {"q_group_size", "version", "w_bit", "zero_point"},
    "fp8": {
        *_GPTQMODEL,
        *_WHICH_MODULES,
        *("act_per_tensor", "activation_scheme", "dequantize", "expert_dtype", "fmt"),
        *("kv_cache_scheme", "scale_fmt", "weight_block_size", "weight_per_tensor"),
        *("weight_scale_method", "weight_scale_semantics"),
    },
    "mxfp4": {*_WHICH_MODULES, "dequantize"},
    "bitsandbytes": {
        *("_load_in_4bit", "_load_in_8bit", "load_in_4bit", "load_in_8bit"),
        *("bnb_4bit_compute_dtype", "bnb_4bit_quant_storage", "bnb_4bit_quant_type"),
        *("bnb_4bit_use_double_quant", "llm_int8_enable_fp32_cpu_offload"),
        *("llm_int8_has_fp16_weight", "llm_int8_skip_modules", "llm_int8_threshold"),
    },
    "compressed-tensors": {
        *("config_groups", "dequantize", "format", "global_compression_ratio", "ignore"),
        *("kv_cache_scheme", "quantization_status", "run_compressed", "sparsity_config"),
        *("transform_config", "use_optimized_inference", "version"),
    },
}
# What GPTQModel's `dynamic` may set for some modules.
PER_MODULE = _SHAPE | _CALIBRATION | {"weight_scale_method"}
# Of compressed-tensors: one of its `config_groups`, and how one kind of tensor is quantised.
GROUP = {"format", "input_activations", "output_activations", "targets", "weights"}
QUANTIZATION_ARGS = {
    *("actorder", "block_structure", "dynamic", "group_size", "num_bits", "observer"),
    *("observer_kwargs", "scale_dtype", "strategy", "symmetric", "type", "zp_dtype"),
}


def refuse_unknown_fields(settings: Settings, known: Collection[str]) -> None:
    """Refuse a field that is not `known`, unless it is null or empty and so asks for nothing."""
    for name, value in settings.items():
        if name not in known and value not in (None, {}):
            raise ValueError(
                f"The quantization_config has {name}={value!r}, which atom_jax does not apply, "
                "so the weights could come out wrong. Use another checkpoint of this model; or, "
                "if the field does not bear on their values, set it to None in hf_overrides."
            )
