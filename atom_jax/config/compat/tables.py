"""vLLM's keywords that we lack, by what becomes of them. `keywords.py` applies these tables."""

REQUEST_LOGS = "enable_log_requests", "disable_log_requests"

# They tune machinery that is not here, or switch on what is always on. No result depends on them.
MOOT = """
    enable_sleep_mode enable_prompt_embeds model_impl
    compilation_config optimization_level performance_mode max_seq_len_to_capture
    cudagraph_capture_sizes max_cudagraph_capture_size cuda_graph_sizes ir_op_priority
    kernel_config enable_flashinfer_autotune monokernel jit_monitor_mode jit_monitor_verbose
    moe_backend linear_backend sparse_indexer_topk_backend gdn_prefill_backend
    kda_prefill_backend kda_decode_backend guided_decoding_backend use_fp64_gumbel

    worker_use_ray engine_use_ray disable_custom_all_reduce
    data_parallel_backend all2all_backend all2all_timeout_seconds distributed_timeout_seconds
    cpu_distributed_timeout_seconds disable_nccl_for_dp_synchronization dp_sync_interval
    data_parallel_coordinator_startup_timeout_seconds enable_nccl_comm_suspend enable_hc_sp
    enable_batch_sharded_sampling enable_ep_weight_filter expert_placement_strategy
    enable_dbo ubatch_size dbo_decode_token_threshold dbo_prefill_token_threshold dbo_schedule
    pp_microbatch_min_tokens dcp_comm_backend dcp_q_replicate dcp_kv_cache_interleave_size
    cp_kv_cache_interleave_size

    swap_space preemption_mode use_v2_block_manager disable_async_output_proc watermark
    prefix_caching_hash_algo prefix_cache_retention_interval prefix_match_unit
    disable_hybrid_kv_cache_manager enable_extensible_kv_cache kv_sharing_fast_prefill
    swa_bounded_replay scheduler_reserve_full_isl async_scheduling_depth stream_interval
    enable_cumem_allocator sleep_mode_backend sleep_mode_offload_cudagraph
    sleep_preserve_parameter_names checkpoint_prepare_on_startup renderer_num_workers
    mamba_config mamba_cache_dtype mamba_ssm_cache_dtype mamba_cache_mode mamba_block_size
    mamba_backend mamba_prefill_backend mamba_ssu_algorithm mamba_cache_philox_rounds
    enable_mamba_cache_stochastic_rounding enable_mamba_shared_prefix_checkpoint
    use_replayssm replayssm_buffer_len

    max_parallel_loading_workers safetensors_load_strategy safetensors_prefetch_num_threads
    safetensors_prefetch_block_size shuffle_safetensors_files release_weight_page_cache
    pt_load_map_location ignore_patterns allow_deprecated_quantization tokenizer_pool_size
    fully_sharded_loras lora_split_k_reduction specialize_active_lora lora_extra_vocab_size
    aggregate_engine_logging show_hidden_metrics_for_version fail_on_environ_validation
    enable_log_requests disable_log_requests

    language_model_only limit_mm_per_prompt allowed_local_media_path allowed_media_domains
    interleave_mm_strings media_io_kwargs mm_processor_kwargs mm_processor_cache_gb
    mm_processor_cache_type mm_processor_device mm_hasher_algorithm mm_tensor_ipc
    mm_shm_cache_max_object_size_mb mm_shm_cache_buffer_name mm_ipc_gpu_memory_gb
    mm_encoder_tp_mode mm_encoder_attn_backend mm_encoder_attn_dtype mm_device_do_normalize
    skip_mm_profiling disable_chunked_mm_input disable_mm_preprocessor_cache encoder_cache_size
    video_pruning_rate video_pruning_method enable_shm_tensor_arena
"""

# By what to use instead. Each is accepted with a value that asks for nothing.
REFUSED = {
    "Leave it out: transformers reads the tokenizer and config.json.": """
        tokenizer_mode config_format
    """,
    "Download the model to a folder, edit it there, and pass the folder.": """
        hf_config_path model_weights code_revision model_loader_extra_config model_share_config
    """,
    "Change the model's config with hf_overrides.": """
        rope_scaling rope_theta disable_sliding_window engram_config
    """,
    "Leave it out, and call generate, embed, classify or encode.": """
        runner task convert io_processor_plugin max_lora_cls_labels
    """,
    "Pass quantization, or kv_cache_dtype for every layer.": """
        quantization_config kv_cache_dtype_skip_layers calculate_kv_scales
    """,
    "The weights stay on the device. Pass a quantization, or a tensor_parallel_size.": """
        cpu_offload_gb cpu_offload_params offload_backend offload_group_size offload_num_in_group
        offload_prefetch_step offload_params
    """,
    "Pages stay on the device. For more of them, pass kv_cache_dtype='fp8'.": """
        kv_transfer_config kv_events_config kv_offloading_size kv_offloading_backend
        max_num_inflight_kv_loads max_async_kv_loads_per_step
    """,
    "Choose the devices with CUDA_VISIBLE_DEVICES, JAX_PLATFORMS or mesh; cores with numactl.": """
        device device_ids numa_bind numa_bind_nodes numa_bind_cpus
    """,
    "Pass coordinator_address='HOST:PORT', with nnodes and node_rank.": """
        master_addr master_port data_parallel_address data_parallel_rpc_port
    """,
    "One process drives all of a host's devices. Pass only the parallel sizes.": """
        distributed_executor_backend
        data_parallel_rank data_parallel_start_rank data_parallel_size_local
        data_parallel_hybrid_lb data_parallel_external_lb data_parallel_multi_port_external_lb
    """,
    "Pass tensor_parallel_size, with enable_expert_parallel for a mixture.": """
        enable_elastic_ep elastic_ep_max_dp_size enable_eplb eplb_config
    """,
    "Pass max_num_seqs, max_num_batched_tokens, or a function as scheduling_policy.": """
        scheduler_cls max_num_scheduled_tokens max_num_active_seqs max_num_partial_prefills
        max_long_partial_prefills long_prefill_token_threshold
        long_prefill_token_threshold_adaptive prefill_schedule_interval enable_prefill_hold
        prefill_hold_ttft_weight prefill_hold_max_wait cache_aware_admission_window
        cache_aware_admission_threshold
    """,
    "Only the server limits its queue, with --max-queue, and drains it before it ends.": """
        max_num_queued_reqs max_num_queued_tokens shutdown_timeout
    """,
    "Pass attention_backend.": "attention_config",
    "Pass speculative_config.": "speculative_model ngram_prompt_lookup_max ngram_prompt_lookup_min",
    "Pass it to chat, as chat_template or chat_template_kwargs.": """
        chat_template chat_template_config
    """,
    "Only the server parses reasoning. A thinking budget reads reasoning_config.": """
        reasoning_parser reasoning_parser_plugin
    """,
    "Set these for each request, in StructuredOutputsParams.": "structured_outputs_config",
    "Pass JAX functions as SamplingParams(logits_processors=...); see docs/probes.md.": """
        logits_processors masked_token_ids watermark_config
    """,
    "Put the tokens in the prompt, and pass prompt_logprobs=0.": "enable_trace_replay",
    "Pass SamplingParams(capture=...), or logprobs_mode; see docs/probes.md.": """
        enable_return_routed_experts return_sampling_mask aux_output_config
    """,
    "Pass skip_tokenizer_init=True.": "tokens_only",
    "Leave it out: an adapter may have any of the layers' linear modules, in their dtype.": """
        lora_dtype lora_target_modules enable_lora_embedding_modules max_expert_lora_rank
        enable_mixed_moe_lora_format enable_moe_shared_loras
    """,
    "The engine runs in your process. Call update_params, or atom_jax.register_model.": """
        worker_cls worker_extension_cls weight_transfer_config model_class_overrides
        additional_config
    """,
    "An engine that fails must be started again; check_health tells when.": """
        enable_fault_tolerance fault_tolerance_config watchdog_config
    """,
    "Call get_metrics or start_profile, or configure the logger 'atom_jax'.": """
        otlp_traces_endpoint collect_detailed_traces per_request_spec_decode_metrics
        kv_cache_metrics kv_cache_metrics_sample custom_histogram_buckets cudagraph_metrics
        enable_layerwise_nvtx_tracing enable_mfu_metrics enable_logging_iteration_details
        ray_workers_use_nsight logging_config log_level
    """,
    "Only text models that generate from left to right run here. Leave it out.": """
        enable_mm_embeds mm_encoder_only mm_encoder_fp8_scale_path mm_encoder_fp8_scale_save_path
        mm_encoder_fp8_scale_save_margin mm_encoder_fp8_scale_save_every_wrap default_mm_loras
        enable_tower_connector_lora enable_mm_processor_stats ec_events_config ec_transfer_config
        ec_manager_config diffusion_config
    """,
}

# Values that ask for nothing, besides "auto" and those that are false.
HARMLESS: dict[str, tuple[object, ...]] = {
    "runner": ("generate", "pooling"),
    "task": ("generate", "embed", "classify", "reward"),
    "convert": ("none", "embed"),
    "distributed_executor_backend": ("mp", "ray", "uni"),
    "tokenizer_mode": ("hf",),
    "config_format": ("hf",),
    "kv_offloading_backend": ("native",),
    "per_request_spec_decode_metrics": ("none",),
    "chat_template_content_format": ("string",),
    "best_of": (1,),
    **dict.fromkeys(("enable_sleep_mode", "enable_prompt_embeds"), (True,)),
    **dict.fromkeys(("offload_num_in_group", "offload_prefetch_step"), (1,)),
    **dict.fromkeys(("prefill_schedule_interval", "max_num_partial_prefills"), (1,)),
}

# For an option that is a dict: its moot keys, and the advice for its refused ones.
KEYS: dict[str, tuple[str, dict[str, str]]] = {
    "hf_overrides": ("max_model_len", {}),  # vLLM's own example has it, and nothing reads it
    "speculative_config": ("enforce_eager draft_tensor_parallel_size max_model_len", {}),
    "pooler_config": (
        "enable_flash_late_interaction",
        {
            "task": "Name it in the call: encode(prompts, pooling_task=...).",
            **dict.fromkeys(("use_activation", "dimensions"), "Pass it in PoolingParams."),
        },
    ),
    "profiler_config": (
        """
        torch_profiler_with_stack torch_profiler_with_flops torch_profiler_with_memory
        torch_profiler_record_shapes torch_profiler_use_gzip torch_profiler_dump_cuda_time_total
        ignore_frontend
        """,
        dict.fromkeys(
            ("delay_iterations", "max_iterations"),
            "Call start_profile and stop_profile around the calls of step that you want.",
        ),
    ),
}

# The same for the classes that describe a request.
FIELDS: dict[str, tuple[str, dict[str, str]]] = {
    "SamplingParams": (
        "skip_clone stream_interval flat_logprobs",
        {
            "best_of": "Pass n and logprobs=0, and choose by cumulative_logprob.",
            "use_beam_search": "Call LLM.beam_search.",
            "logprob_token_ids": "Pass logprobs=-1, to an engine with max_logprobs=-1.",
            "prompt_logprob_token_ids": "Pass prompt_logprobs=-1, with max_logprobs=-1.",
            "trace_decode_token_ids": "Put them in the prompt, and pass prompt_logprobs=0.",
            "skip_reading_prefix_cache": "Give the prompt a cache_salt of its own.",
            "repetition_detection": "Watch the results of step, and call abort_request.",
            "routed_experts_prompt_start": "Pass capture; see docs/probes.md.",
            "extra_args": "Give a LogitsProcessor its arguments; see docs/probes.md.",
            "watermarking": "Write it as one of logits_processors; see docs/probes.md.",
        },
    ),
    "StructuredOutputsParams": (
        "",
        {
            "disable_additional_properties": "Put additionalProperties: false in the schema.",
            "structural_tag": "Pass a grammar.",
        },
    ),
    "BeamSearchParams": (
        "",
        dict.fromkeys(
            ("structured_outputs", "allowed_token_ids", "watermarking"),
            "Sample with generate and n, and choose by cumulative_logprob.",
        ),
    ),
    "LoRARequest": ("base_model_name load_inplace is_3d_lora_weight", {}),
}
