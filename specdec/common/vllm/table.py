"""What becomes of each option of vLLM's that is not also ours. docs/vllm.md shows the same tables."""

from typing import Any, NamedTuple

# vLLM's name -> ours
RENAMED = {
    "gpu_memory_utilization": "memory_utilization",
    "num_gpu_blocks_override": "num_blocks",
    "enforce_eager": "graph_config.mode",
    "compilation_config.cudagraph_mode": "graph_config.mode",
    "compilation_config.cudagraph_capture_sizes": "graph_config.capture_sizes",
    "compilation_config.max_cudagraph_capture_size": "graph_config.max_capture_size",
    "cudagraph_capture_sizes": "graph_config.capture_sizes",
    "max_cudagraph_capture_size": "graph_config.max_capture_size",
    "spec_method": "speculative_config.method",
    "spec_model": "speculative_config.model",
    "spec_tokens": "speculative_config.num_speculative_tokens",
    "rope_scaling": "hf_overrides.rope_scaling",
    "rope_theta": "hf_overrides.rope_theta",
    "model_tag": "model",
    "structured_outputs_config.reasoning_parser": "reasoning_parser",
    "shutdown_timeout": "drain_seconds",
}

SHORT_FLAGS = {
    "-q": "quantization",
    "-tp": "tensor_parallel_size",
    "-sc": "speculative_config",
    "-cc": "compilation_config",
    "-ac": "attention_config",
    "-dc": "diffusion_config",
    "-O": "optimization_level",
    "-ep": "enable_expert_parallel",
    "-pp": "pipeline_parallel_size",
    "-dcp": "decode_context_parallel_size",
    "-pcp": "prefill_context_parallel_size",
    "-dp": "data_parallel_size",
    "-dpa": "data_parallel_address",
    "-dpb": "data_parallel_backend",
    "-dpe": "data_parallel_external_lb",
    "-dph": "data_parallel_hybrid_lb",
    "-dpl": "data_parallel_size_local",
    "-dpm": "data_parallel_multi_port_external_lb",
    "-dpn": "data_parallel_rank",
    "-dpp": "data_parallel_rpc_port",
    "-dpr": "data_parallel_start_rank",
    "-asc": "api_server_count",
    "-n": "nnodes",
    "-r": "node_rank",
}


class Row(NamedTuple):
    """A name that ends in ! is a flag with no value, and one that ends in + takes several."""

    reason: str
    spelt: str
    section: str = ""  # the mapping whose keys these are
    harmless: tuple[Any, ...] = ()  # a refused option is ignored at these values, and when it is off, 0 or empty

    @property
    def names(self) -> list[str]:
        return [f"{self.section}.{name}".lstrip(".").rstrip("!+") for name in self.spelt.split()]


SERVER = Row(
    "Only `specdec serve` reads these.",
    """host port api_key+ served_model_name+ allowed_origins tool_call_parser reasoning_parser
    default_chat_template_kwargs disable_log_stats! max_queue max_body_bytes drain_seconds""",
)

IGNORED = (
    SERVER,
    Row("No code in a checkpoint is ever run.", "trust_remote_code! code_revision"),
    Row(
        "These are always on.",
        """enable_auto_tool_choice! enable_chunked_prefill! enable_prompt_tokens_details!
        enable_tokenizer_info_endpoint! allow_deprecated_quantization! exclude_tools_when_tool_choice_none!""",
    ),
    Row(
        "The backend chooses its kernels.",
        """additional_config attention_backend attention_config kernel_config moe_backend linear_backend mamba_backend
        mamba_config mamba_ssu_algorithm gdn_prefill_backend kda_prefill_backend kda_decode_backend
        sparse_indexer_topk_backend enable_flashinfer_autotune! monokernel! ir_op_priority disable_cascade_attn!
        use_fp64_gumbel! optimization_level performance_mode engram_config max_seq_len_to_capture
        mamba_prefill_backend""",
    ),
    Row(
        "Nothing goes through torch.compile.",
        """mode level backend custom_ops splitting_ops pass_config cache_dir debug_dump_path compile_cache_save_format
        compile_mm_encoder compile_sizes compile_ranges_endpoints dynamic_shapes_config inductor_compile_config
        inductor_passes use_inductor use_inductor_graph_partition fast_moe_cold_start ir_enable_torch_wrap""",
        "compilation_config",
    ),
    Row(
        "`graph_config` alone says which graphs there are.",
        """cudagraph_specialize_lora cudagraph_mm_encoder cudagraph_decoder_replay use_breakable_cudagraph
        encoder_cudagraph_token_budgets encoder_cudagraph_max_token_budget encoder_cudagraph_max_frames_per_batch
        encoder_cudagraph_max_vision_items_per_batch decoder_replay_cudagraph_capture_sizes
        decoder_replay_trim_threshold prefill_cudagraph_capture_token_sizes max_prefill_cudagraph_capture_tokens
        decode_cudagraph_capture_request_sizes max_decode_cudagraph_capture_requests
        max_decode_cudagraph_capture_tokens cudagraph_num_of_warmups cudagraph_copy_inputs""",
        "compilation_config",
    ),
    Row(
        "The scheduler has its own rules.",
        """async_scheduling! max_num_scheduled_tokens max_num_active_seqs long_prefill_token_threshold
        long_prefill_token_threshold_adaptive! max_num_partial_prefills max_long_partial_prefills
        prefill_schedule_interval scheduler_reserve_full_isl! watermark stream_interval num_scheduler_steps
        disable_chunked_mm_input! async_scheduling_depth enable_prefill_hold! prefill_hold_ttft_weight
        prefill_hold_max_wait cache_aware_admission_window cache_aware_admission_threshold""",
    ),
    Row(
        "The cache has its own layout.",
        """swap_space prefix_caching_hash_algo prefix_cache_retention_interval prefix_match_unit
        disable_hybrid_kv_cache_manager! enable_extensible_kv_cache! kv_sharing_fast_prefill! swa_bounded_replay!
        calculate_kv_scales! mamba_cache_dtype mamba_ssm_cache_dtype mamba_cache_mode mamba_block_size
        enable_mamba_shared_prefix_checkpoint! enable_mamba_cache_stochastic_rounding! mamba_cache_philox_rounds
        use_replayssm! replayssm_buffer_len enable_cumem_allocator!""",
    ),
    Row(
        "`tensor_parallel_size` shards everything, the experts too, in one way.",
        """enable_expert_parallel! enable_ep_weight_filter! all2all_backend enable_eplb! eplb_config
        expert_placement_strategy decode_context_parallel_size dcp_comm_backend dcp_q_replicate!
        dcp_kv_cache_interleave_size cp_kv_cache_interleave_size enable_hc_sp! enable_batch_sharded_sampling!
        enable_dbo! ubatch_size dbo_decode_token_threshold dbo_prefill_token_threshold disable_custom_all_reduce!
        distributed_executor_backend distributed_timeout_seconds cpu_distributed_timeout_seconds numa_bind!
        numa_bind_nodes+ numa_bind_cpus+ enable_shm_tensor_arena! shm_tensor_arena_slots shm_tensor_arena_slot_mb
        all2all_timeout_seconds dbo_schedule""",
    ),
    Row(
        "Files are read in one way.",
        """safetensors_load_strategy safetensors_prefetch_num_threads safetensors_prefetch_block_size
        model_loader_extra_config max_parallel_loading_workers ignore_patterns+ use_tqdm_on_load! pt_load_map_location
        config_format skip_tokenizer_init! release_weight_page_cache! shuffle_safetensors_files!""",
    ),
    Row(
        "Images have their own limits and cache, and no URL is fetched.",
        """limit_mm_per_prompt allowed_media_domains+ media_io_kwargs interleave_mm_strings! skip_mm_profiling!
        mm_processor_cache_gb mm_processor_cache_type disable_mm_preprocessor_cache! mm_hasher_algorithm
        mm_shm_cache_max_object_size_mb mm_encoder_tp_mode mm_encoder_attn_backend mm_encoder_attn_dtype
        mm_encoder_fp8_scale_path mm_encoder_fp8_scale_save_path mm_encoder_fp8_scale_save_margin mm_tensor_ipc
        mm_processor_device mm_ipc_gpu_memory_gb mm_device_do_normalize! video_pruning_rate video_pruning_method
        mm_shm_cache_buffer_name mm_encoder_fp8_scale_save_every_wrap! encoder_cache_size""",
    ),
    Row(
        "Logs and metrics are not configured.",
        """log_level logging_config log_config_file uvicorn_log_level disable_uvicorn_access_log!
        disable_access_log_for_endpoints enable_log_requests! disable_log_requests! enable_log_outputs!
        enable_log_deltas! max_log_len log_error_stack! aggregate_engine_logging! enable_logging_iteration_details!
        show_hidden_metrics_for_version kv_cache_metrics! kv_cache_metrics_sample cudagraph_metrics!
        enable_mfu_metrics! custom_histogram_buckets enable_mm_processor_stats! enable_layerwise_nvtx_tracing!
        jit_monitor_mode jit_monitor_verbose! ray_workers_use_nsight! profiler_config watchdog_config
        fail_on_environ_validation!""",
    ),
    Row(
        "The server is one process, with its own settings.",
        """api_server_count renderer_num_workers disable_frontend_multiprocessing! h11_max_incomplete_event_size
        h11_max_header_count disable_fastapi_docs! enable_offline_docs! chat_template_content_format fingerprint_mode
        fingerprint_value guided_decoding_backend enable_reasoning! max_tokenize_tokens""",
    ),
    Row(
        "Grammars are always llguidance's.",
        "backend disable_any_whitespace disable_fallback",
        "structured_outputs_config",
    ),
    Row(
        "Drafters run as the target does, and never change the output.",
        """draft_tensor_parallel_size max_model_len enforce_eager attention_backend moe_backend kv_cache_dtype
        code_revision draft_load_config draft_sample_method disable_padded_drafter_batch use_local_argmax_reduction
        disable_by_batch_size num_speculative_tokens_per_batch_size suffix_decoding_max_tree_depth
        suffix_decoding_max_cached_requests suffix_decoding_max_spec_factor suffix_decoding_min_token_prob
        suffix_decoding_corpus_tokens draft_decode_context_parallel_size draft_enable_eplb draft_lm_head_quantization
        draft_temperature_scale dspark_draft_topk xpress_topc index_share_for_mtp_iteration
        enable_adaptive_verification prefill_skip_draft_verification prefill_context_kv_only""",
        "speculative_config",
    ),
    Row(
        "These only tune something that is refused below.",
        """max_loras max_lora_rank max_cpu_loras lora_dtype lora_target_modules+ fully_sharded_loras!
        specialize_active_lora! enable_tower_connector_lora! enable_mixed_moe_lora_format! enable_moe_shared_loras!
        max_lora_cls_labels data_parallel_address data_parallel_rpc_port data_parallel_backend
        data_parallel_supervisor_port dp_supervisor_probe_interval_s dp_supervisor_probe_timeout_s
        dp_supervisor_probe_failure_threshold dp_sync_interval disable_nccl_for_dp_synchronization!
        elastic_ep_max_dp_size master_addr master_port offload_backend cpu_offload_params+ offload_num_in_group
        offload_prefetch_step offload_params+ kv_offloading_backend sleep_mode_backend sleep_mode_offload_cudagraph!
        sleep_preserve_parameter_names+ enable_nccl_comm_suspend! enable_flash_late_interaction!
        cohere_is_reasoning_model! cohere_format max_expert_lora_rank lora_split_k_reduction
        enable_lora_embedding_modules! data_parallel_coordinator_startup_timeout_seconds pp_microbatch_min_tokens
        max_num_inflight_kv_loads max_async_kv_loads_per_step endpoint_plugin_stop_timeout
        headless_client_handshake_address""",
    ),
)

REFUSED = (
    Row("There is no LoRA. Merge the adapter into its base model.", "enable_lora! lora_modules+ default_mm_loras"),
    Row(
        "A model is shared among devices only by `tensor_parallel_size`.",
        "pipeline_parallel_size prefill_context_parallel_size",
        harmless=(1,),
    ),
    Row(
        "There is no data parallelism. Start one server for each copy of the model.",
        "data_parallel_size data_parallel_size_local",
        harmless=(1,),
    ),
    Row(
        "A server has no peers. Start each alone, behind a load balancer.",
        """data_parallel_rank data_parallel_start_rank data_parallel_hybrid_lb! data_parallel_external_lb!
        data_parallel_multi_port_external_lb! enable_elastic_ep! enable_fault_tolerance! fault_tolerance_config""",
    ),
    Row("To use several machines, start under torchrun.", "nnodes", harmless=(1,)),
    Row("Under torchrun, rank 0 serves and the others follow.", "node_rank headless!"),
    Row("Choose the kind of device with `backend`.", "device", harmless=("auto",)),
    Row("Choose devices with the vendor's variable, such as CUDA_VISIBLE_DEVICES.", "device_ids"),
    Row(
        "Weights and caches stay on the device.",
        """cpu_offload_gb offload_group_size kv_offloading_size kv_transfer_config kv_events_config ec_transfer_config
        ec_manager_config mm_encoder_only! weight_transfer_config enable_sleep_mode! checkpoint_prepare_on_startup!
        ec_events_config model_share_config""",
    ),
    Row("Size the cache with `num_blocks` or `memory_utilization`.", "kv_cache_memory_bytes"),
    Row(
        "`quantization` and `kv_cache_dtype` apply to the whole model.",
        "quantization_config kv_cache_dtype_skip_layers+",
    ),
    Row(
        "Models only generate text.",
        "runner task convert pooler_config diffusion_config omni!",
        harmless=("auto", "generate", "none"),
    ),
    Row(
        "The model's own folder gives its config and weights. `hf_overrides` changes the config.",
        "hf_config_path model_weights disable_sliding_window!",
    ),
    Row("Only transformers' tokenizer files are read.", "tokenizer_mode", harmless=("auto", "hf", "slow", "mistral")),
    Row("Set HF_TOKEN or HF_HUB_CACHE in the environment.", "hf_token download_dir"),
    Row("The checkpoint's preprocessor_config.json sets an image's size.", "mm_processor_kwargs"),
    Row(
        "A request holds its own text, token ids and images, and no embeddings, paths or templates.",
        """enable_prompt_embeds! enable_mm_embeds! allowed_local_media_path trust_request_chat_template!
        trust_request_mm_kwargs! enable_prompt_token_ids!""",
    ),
    Row(
        "vLLM's plugins do not run here.",
        """logits_processors+ tool_parser_plugin reasoning_parser_plugin io_processor_plugin middleware
        worker_extension_cls scheduler_cls model_class_overrides tool_server""",
    ),
    Row("A device plugs in as a `backend`.", "worker_cls", harmless=("auto",)),
    Row("Forbid tokens with a request's `logit_bias`.", "masked_token_ids+"),
    Row("Requests run in the order of their arrival.", "scheduling_policy", harmless=("fcfs",)),
    Row("Limit the queue with `max_queue`.", "max_num_queued_reqs max_num_queued_tokens"),
    Row("A token has at most 20 alternatives.", "max_logprobs", harmless=tuple(range(1, 21))),
    Row("Log-probabilities are the model's own.", "logprobs_mode", harmless=("raw_logprobs",)),
    Row(
        "Prompts and answers have one form.",
        """response_role return_tokens_as_token_ids! return_sampling_mask! enable_return_routed_experts!
        aux_output_config enable_force_include_usage! enable_per_request_metrics! per_request_spec_decode_metrics
        enable_request_id_headers! reasoning_config watermark_config
        enable_trace_replay! tokens_only! reasoning_effort_map tool_strict_level anthropic_disabled_thinking_effort
        sse_keep_alive_interval""",
        harmless=("assistant", "auto", "none"),
    ),
    Row(
        "There are no traces, and no such routes.",
        """otlp_traces_endpoint collect_detailed_traces+ enable_server_load_tracking! enable_scale_out!
        mm_tensor_refs_config grpc! grpc_port""",
    ),
    Row(
        "The server speaks plain HTTP on a TCP port. Put a proxy in front of it.",
        "ssl_keyfile ssl_certfile ssl_ca_certs ssl_cert_reqs ssl_ciphers enable_ssl_refresh! uds root_path",
    ),
    Row(
        "CORS is set by `allowed_origins` alone.",
        "allow_credentials! allowed_methods allowed_headers",
        harmless=(["*"],),
    ),
    Row(
        "A schema is enforced as it is written, on the answer alone.",
        "disable_additional_properties enable_in_reasoning reasoning_parser_plugin",
        "structured_outputs_config",
    ),
    Row(
        "A drafter runs as its checkpoint says, and a draft is accepted only if the target samples it too.",
        """parallel_drafting draft_model_config speculative_token_tree rejection_sample_method
        synthetic_acceptance_rates synthetic_acceptance_length fly_window_size fly_entropy_threshold
        fly_entropy_top_k subfolder custom_method speculator_options""",
        "speculative_config",
        harmless=("standard", "block"),
    ),
)

REFUSED_METHODS = ("medusa", "mlp_speculator", "dfly", "single_forward", "double_forward", "extract_hidden_states")

# Values that only choose among vLLM's ways of doing one thing. They are ignored, which leaves our default.
IGNORED_VALUES = {
    "load_format": ("hf", "safetensors", "pt", "gguf", "mistral", "fastsafetensors", "instanttensor", "runai_streamer"),
    "kv_cache_dtype": ("bfloat16", "float16"),
}


def _marked(mark: str) -> set[str]:
    return {word[:-1] for row in IGNORED + REFUSED for word in row.spelt.split() if word.endswith(mark)}


SWITCHES = _marked("!") | {"enforce_eager"}
LISTS = _marked("+") | {"cudagraph_capture_sizes"}
ROWS = {name: row for row in IGNORED + REFUSED for name in row.names}
NAMES = [*RENAMED, *ROWS]
OPTIONS = {name.partition(".")[0] for name in NAMES}  # what a flag can be called
