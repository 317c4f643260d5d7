"""The flags of `vllm serve` 0.36, and retired ones, that need a rule. Each is a keyword too.

A flag that is a setting of ours, with the same values, needs none. A dotted name is one key of
a JSON flag; the other keys go by the flag's own row. After a change, run `make docs`.
"""

import operator
from collections.abc import Mapping
from typing import Any

from manyrail.config.parsing import read_json_value
from manyrail.config.vllm.rules import AS_ASKED, Becomes, ByValue, Ignored, Refused, Row, Table

SHORT_FORMS = {
    "-tp": "tensor_parallel_size",
    "-pp": "pipeline_parallel_size",
    "-dp": "data_parallel_size",
    "-q": "quantization",
    "-O": "optimization_level",
    "-ac": "attention_config",
    "-asc": "api_server_count",
    "-cc": "compilation_config",
    "-dc": "diffusion_config",
    "-dcp": "decode_context_parallel_size",
    "-dpa": "data_parallel_address",
    "-dpb": "data_parallel_backend",
    "-dpe": "data_parallel_external_lb",
    "-dph": "data_parallel_hybrid_lb",
    "-dpl": "data_parallel_size_local",
    "-dpm": "data_parallel_multi_port_external_lb",
    "-dpn": "data_parallel_rank",
    "-dpp": "data_parallel_rpc_port",
    "-dpr": "data_parallel_start_rank",
    "-ep": "enable_expert_parallel",
    "-n": "nnodes",
    "-pcp": "prefill_context_parallel_size",
    "-r": "node_rank",
    "-sc": "speculative_config",
}

OWN_KERNELS = Ignored("the platform chooses the kernels")
_NO_VIDEO = Ignored("a request with video or audio is refused")
_HUB_LAYOUT = "models are read in Hugging Face's layout: leave it out, and name a model in that"
_ONE_COMMAND = "one command starts every rank; for several machines, give `--ray-address`"
_POOLING = Becomes("runner", "pooling")


def short_forms_of(name: str) -> list[str]:
    return [flag for flag, meant in SHORT_FORMS.items() if meant == name]


def _image_count(limit: Any) -> Any:
    """vLLM also takes `{"count": 4, "width": 512}`, whose sizes only guide its profiling."""
    return limit.get("count") if isinstance(limit, Mapping) else limit


# Values and keys that vLLM has for a setting of ours.
VALUES = Table(
    Row(
        "attention_backend=",
        ByValue({"auto flash* *_attn* *_mla* *_aiter_* *_sdpa flex_* xformers": OWN_KERNELS}),
    ),
    Row(
        "scheduler_cls=",
        ByValue(
            {
                "vllm.*.scheduler.scheduler vllm.*.asyncscheduler": Ignored(
                    "the platform chooses the scheduler"
                ),
                "vllm.* vllm_*.*": Refused("vLLM's classes do not load: name a Manyrail scheduler"),
            }
        ),
    ),
    Row(
        "load_format=",
        ByValue(
            {
                "hf npcache": Becomes("load_format", "auto"),
                "fastsafetensors instanttensor runai_streamer": Becomes(
                    "load_format", "safetensors"
                ),
                "mistral tensorizer *sharded*": Refused(_HUB_LAYOUT),
            }
        ),
    ),
    Row(
        "kv_cache_dtype=",
        ByValue({"fp8_e5m2 fp8_inc fp8_ds_mla": Refused("give `fp8`, which is E4M3, or `int8`")}),
    ),
    Row(
        "distributed_executor_backend=",
        ByValue({"external_launcher": Refused(_ONE_COMMAND)}),
    ),
    Row("limit_mm_per_prompt.image=", Becomes("limit_mm_per_prompt.image", convert=_image_count)),
    Row("limit_mm_per_prompt.video= limit_mm_per_prompt.audio=", _NO_VIDEO),
    Row("reasoning_config.reasoning_parser=", Becomes("reasoning_parser")),
    Row(
        "speculative_config.method=",
        ByValue({"ngram_gpu": Becomes("speculative_config.method", "ngram")}),
    ),
    Row(
        """
        speculative_config.attention_backend= speculative_config.moe_backend=
        speculative_config.draft_tensor_parallel_size= speculative_config.enforce_eager=
        speculative_config.max_model_len= speculative_config.kv_cache_dtype=
        speculative_config.draft_sample_method= speculative_config.disable_by_batch_size=
        speculative_config.disable_padded_drafter_batch=
        speculative_config.use_local_argmax_reduction=
        speculative_config.num_speculative_tokens_per_batch_size=
        """,
        Ignored("it only tunes how drafts are made"),
    ),
)

# vLLM's `LLM` takes these too, where they are settings of our server alone.
SERVER_ONLY = Ignored("only the server has this setting")
ENGINE_ARGS = Table(
    Row("served_model_name=... log_level= otlp_traces_endpoint= shutdown_timeout=", SERVER_ONLY)
)

_TRANSLATED = (
    Row("device=", ByValue({"auto": AS_ASKED}, Becomes("platform"))),
    Row("device_memory_utilization=", Becomes("gpu_memory_utilization")),
    Row("num_gpu_blocks_override=", Becomes("num_kv_blocks")),
    Row("rope_scaling=", Becomes("hf_overrides.rope_scaling", convert=read_json_value)),
    Row("rope_theta=", Becomes("hf_overrides.rope_theta", convert=read_json_value)),
    Row("spec_method=", Becomes("speculative_config.method")),
    Row(
        "spec_model= speculative_model=",
        ByValue(
            {"?ngram?": Becomes("speculative_config.method", "ngram")},
            Becomes("speculative_config.model"),
        ),
    ),
    Row(
        "spec_tokens= num_speculative_tokens=",
        Becomes("speculative_config.num_speculative_tokens"),
    ),
    Row("ngram_prompt_lookup_min=", Becomes("speculative_config.prompt_lookup_min")),
    Row("ngram_prompt_lookup_max=", Becomes("speculative_config.prompt_lookup_max")),
    Row("structured_outputs_config.reasoning_parser=", Becomes("reasoning_parser")),
    Row(
        "task= convert=",
        ByValue(
            {
                "auto none": AS_ASKED,
                "generate": Becomes("runner", "generate"),
                "embed embedding classify score": _POOLING,
            },
            Refused("a model generates, embeds, classifies or scores; see `--runner`"),
        ),
    ),
    Row(
        "worker_use_ray",
        ByValue({"true": Becomes("distributed_executor_backend", "ray")}, AS_ASKED),
    ),
    Row(
        "data_parallel_backend=",
        ByValue({"mp": AS_ASKED}, Becomes("distributed_executor_backend")),
    ),
    Row("disable_log_stats", ByValue({"true": Becomes("log_stats_interval", 0)}, AS_ASKED)),
    Row("enable_log_requests", Becomes("request_log")),
    Row("disable_log_requests", Becomes("request_log", convert=operator.not_)),
    Row("disable_uvicorn_access_log", Becomes("access_log", convert=operator.not_)),
    Row("logging_config.log_level=", Becomes("log_level")),
    Row("logging_config.formatter=", Becomes("log_format")),
)

_IGNORED = (
    Row(
        """
        compilation_config= optimization_level= performance_mode= cudagraph_capture_sizes=...
        cuda_graph_sizes=... max_cudagraph_capture_size= max_seq_len_to_capture=
        max_context_len_to_capture= jit_monitor_mode= jit_monitor_verbose
        """,
        Ignored("models are not compiled, and the platform chooses which graphs to capture"),
    ),
    Row(
        """
        attention_config= kernel_config= ir_op_priority= moe_backend= linear_backend= monokernel
        enable_flashinfer_autotune disable_cascade_attn sparse_indexer_topk_backend= mamba_config=
        mamba_backend= mamba_prefill_backend= mamba_ssu_algorithm= gdn_prefill_backend=
        kda_prefill_backend= kda_decode_backend= use_replayssm replayssm_buffer_len=
        mm_encoder_attn_backend= use_fp64_gumbel enable_flash_late_interaction
        kv_sharing_fast_prefill swa_bounded_replay engram_config=
        """,
        OWN_KERNELS,
    ),
    Row(
        """
        enable_chunked_prefill long_prefill_token_threshold= long_prefill_token_threshold_adaptive
        max_num_partial_prefills= max_long_partial_prefills= max_num_scheduled_tokens=
        disable_chunked_mm_input
        """,
        Ignored("prompts are always prefilled in chunks, which `--max-num-batched-tokens` bounds"),
    ),
    Row(
        """
        async_scheduling async_scheduling_depth= num_scheduler_steps= multi_step_stream_outputs
        scheduler_delay_factor= scheduler_reserve_full_isl disable_async_output_proc watermark=
        max_num_active_seqs= prefill_schedule_interval= enable_prefill_hold prefill_hold_max_wait=
        prefill_hold_ttft_weight= cache_aware_admission_window= cache_aware_admission_threshold=
        num_lookahead_slots= pp_microbatch_min_tokens= stream_interval=
        """,
        Ignored("it tunes vLLM's scheduler"),
    ),
    Row(
        """
        swap_space= preemption_mode= kv_offloading_size= kv_offloading_backend=
        max_num_inflight_kv_loads= max_async_kv_loads_per_step=
        """,
        Ignored("`--host-cache-bytes` sizes each rank's host memory for evicted blocks"),
    ),
    Row(
        """
        use_v2_block_manager disable_hybrid_kv_cache_manager enable_extensible_kv_cache
        prefix_caching_hash_algo= prefix_cache_retention_interval= prefix_match_unit=
        mamba_block_size= mamba_cache_mode= enable_mamba_shared_prefix_checkpoint
        enable_cumem_allocator
        """,
        Ignored("it tunes vLLM's cache manager"),
    ),
    Row(
        """
        mamba_cache_dtype= mamba_ssm_cache_dtype= enable_mamba_cache_stochastic_rounding
        mamba_cache_philox_rounds=
        """,
        Ignored("recurrent states are always float32"),
    ),
    Row(
        """
        enable_expert_parallel enable_ep_weight_filter enable_eplb eplb_config= all2all_backend=
        all2all_timeout_seconds= expert_placement_strategy= num_redundant_experts= enable_dbo
        dbo_schedule= dbo_decode_token_threshold= dbo_prefill_token_threshold= ubatch_size=
        elastic_ep_max_dp_size=
        """,
        Ignored("experts are split by `-tp` and `-pp` alone, so each replica holds them all"),
    ),
    Row(
        """
        decode_context_parallel_size= dcp_comm_backend= dcp_q_replicate enable_hc_sp
        dcp_kv_cache_interleave_size= cp_kv_cache_interleave_size= enable_batch_sharded_sampling
        disable_custom_all_reduce enable_shm_tensor_arena disable_nccl_for_dp_synchronization
        dp_sync_interval= master_addr= master_port= data_parallel_address= data_parallel_rpc_port=
        """,
        Ignored("it tunes how vLLM's ranks communicate"),
    ),
    Row(
        """
        distributed_timeout_seconds= cpu_distributed_timeout_seconds= watchdog_config=
        data_parallel_coordinator_startup_timeout_seconds= data_parallel_supervisor_port=
        dp_supervisor_probe_interval_s= dp_supervisor_probe_timeout_s=
        dp_supervisor_probe_failure_threshold= fault_tolerance_config=
        """,
        Ignored("`--rank-timeout` and `--step-timeout` decide when a rank has failed"),
    ),
    Row(
        "numa_bind numa_bind_nodes=... numa_bind_cpus=...",
        Ignored("only CPU ranks are bound, by the platform option `cpu.bind`"),
    ),
    Row(
        """
        safetensors_load_strategy= safetensors_prefetch_num_threads= shuffle_safetensors_files
        safetensors_prefetch_block_size= model_loader_extra_config= max_parallel_loading_workers=
        use_tqdm_on_load release_weight_page_cache pt_load_map_location=
        allow_deprecated_quantization offload_backend= offload_num_in_group= offload_prefetch_step=
        offload_params=... cpu_offload_params=...
        """,
        Ignored("it tunes vLLM's weight loader"),
    ),
    Row(
        """
        mm_processor_cache_gb= mm_processor_cache_type= disable_mm_preprocessor_cache
        mm_hasher_algorithm= mm_shm_cache_max_object_size_mb= mm_shm_cache_buffer_name=
        mm_encoder_tp_mode= mm_tensor_ipc= mm_ipc_gpu_memory_gb= mm_processor_device=
        mm_device_do_normalize skip_mm_profiling encoder_cache_size=
        """,
        Ignored("it tunes vLLM's image pipeline"),
    ),
    Row(
        "video_pruning_rate= video_pruning_method= media_io_kwargs.video= media_io_kwargs.audio=",
        _NO_VIDEO,
    ),
    Row(
        """
        max_cpu_loras= fully_sharded_loras specialize_active_lora lora_split_k_reduction=
        lora_extra_vocab_size= max_expert_lora_rank= max_lora_cls_labels=
        enable_lora_embedding_modules enable_tower_connector_lora enable_mixed_moe_lora_format
        enable_moe_shared_loras
        """,
        Ignored("an adapter is applied whole, or refused when it loads"),
    ),
    Row(
        """
        guided_decoding_backend= guided_decoding_disable_fallback structured_outputs_config.backend=
        structured_outputs_config.disable_fallback=
        """,
        Ignored("there is one grammar engine"),
    ),
    Row("enable_reasoning", Ignored("reasoning is parsed whenever a parser is named or found")),
    Row(
        """
        api_server_count= disable_frontend_multiprocessing engine_use_ray renderer_num_workers=
        tokenizer_pool_size= tokenizer_pool_type= tokenizer_pool_extra_config=
        endpoint_plugin_stop_timeout= fail_on_environ_validation
        """,
        Ignored("it tunes vLLM's API server processes"),
    ),
    Row(
        "h11_max_incomplete_event_size= h11_max_header_count=",
        Ignored("a request's headers may have 1 MiB in all"),
    ),
    Row("max_tokenize_tokens=", Ignored("`--max-body-bytes` bounds what is tokenized")),
    Row("disable_fastapi_docs enable_offline_docs", Ignored("no API docs are served")),
    Row("enable_server_load_tracking enable_request_id_headers", Ignored("it is always on")),
    Row(
        "enable_log_outputs enable_log_deltas max_log_len=",
        Ignored("prompts and replies are never logged"),
    ),
    Row(
        """
        uvicorn_log_level= logging_config= log_config_file= log_error_stack aggregate_engine_logging
        disable_access_log_for_endpoints= enable_logging_iteration_details
        """,
        Ignored("`--log-level`, `--log-format` and `--access-log` shape the log"),
    ),
    Row(
        """
        show_hidden_metrics_for_version= custom_histogram_buckets= kv_cache_metrics enable_metrics
        kv_cache_metrics_sample= cudagraph_metrics enable_mfu_metrics enable_mm_processor_stats
        collect_detailed_traces=... profiler_config= enable_layerwise_nvtx_tracing
        ray_workers_use_nsight fingerprint_mode= fingerprint_value=
        """,
        Ignored("Manyrail lacks these diagnostics"),
    ),
    Row(
        """
        sleep_mode_backend= sleep_mode_offload_cudagraph sleep_preserve_parameter_names=...
        enable_nccl_comm_suspend cohere_format= cohere_is_reasoning_model
        mm_encoder_fp8_scale_path= mm_encoder_fp8_scale_save_path=
        mm_encoder_fp8_scale_save_margin= mm_encoder_fp8_scale_save_every_wrap
        """,
        Ignored("it tunes a feature that another flag turns on, and that flag is refused"),
    ),
)

_REFUSED = (
    Row(
        "tokenizer_mode=",
        Refused(
            "chats are rendered by a Jinja template: leave it out to use the model's, "
            "or give `--chat-template`",
            unless="auto hf slow",
        ),
    ),
    Row("config_format=", Refused(_HUB_LAYOUT, unless="auto hf")),
    Row(
        "hf_config_path= model_class_overrides=",
        Refused("change the model's config with `--hf-overrides`"),
    ),
    Row("model_weights= model_share_config=", Refused("name the weights' folder as the model")),
    Row("code_revision=", Refused("a model's code is pinned with its weights, by `--revision`")),
    Row(
        "ignore_patterns=...",
        Refused("choose the weight files with `--load-format`", unless="original/*"),
    ),
    Row(
        "cpu_offload_gb= offload_group_size=",
        Refused("weights stay on the device: use `--quantization`, `-tp` or `-pp`", unless="0"),
    ),
    Row("quantization_config=", Refused("use `--quantization`, or a quantized checkpoint")),
    Row(
        "calculate_kv_scales quantization_param_path= kv_cache_dtype_skip_layers=...",
        Refused("`fp8` caches use the checkpoint's scales; `--kv-cache-dtype int8` needs none"),
    ),
    Row(
        "lora_dtype= mm_encoder_attn_dtype= override_attention_dtype=",
        Refused("`--dtype` and `--kv-cache-dtype` set every type", unless="auto"),
    ),
    Row("disable_sliding_window", Refused("set `--max-model-len` to the window's size")),
    Row(
        "attention_config.use_non_causal= pooler_config= override_pooler_config=",
        Refused("the checkpoint's own files say how it attends and pools: edit those"),
    ),
    Row(
        "logprobs_mode=",
        Refused("logprobs are taken before penalties and temperature", unless="raw_logprobs"),
    ),
    Row(
        "logits_processors=... logits_processor_pattern= watermark_config=",
        Refused("vLLM's classes do not load: write a Manyrail logits processor"),
    ),
    Row("masked_token_ids=...", Refused("send `logit_bias` in the request")),
    Row(
        """
        worker_cls= worker_extension_cls= additional_config= override_neuron_config=
        io_processor_plugin=
        """,
        Refused("it is for vLLM's plugins: see `--platform` and `--platform-option`", "auto"),
    ),
    Row(
        """
        tool_parser_plugin= reasoning_parser_plugin=
        structured_outputs_config.reasoning_parser_plugin=
        """,
        Refused("vLLM's parsers do not load: name a built-in parser, or a Manyrail plugin's"),
    ),
    Row(
        "reasoning_effort_map= anthropic_disabled_thinking_effort=",
        Refused("map efforts in the template that `--chat-template` names", unless="auto"),
    ),
    Row(
        """
        structured_outputs_config= guided_decoding_disable_any_whitespace
        guided_decoding_disable_additional_properties
        """,
        Refused("the request's schema or grammar decides what is allowed"),
    ),
    Row("tool_strict_level=", Refused("mark tools as `strict` in the request", unless="auto")),
    Row("exclude_tools_when_tool_choice_none", Refused("leave the tools out of the request")),
    Row("tool_server=", Refused("the server runs no tools: run them in the client")),
    Row("response_role=", Refused("replies have the role `assistant`", unless="assistant")),
    Row("return_tokens_as_token_ids", Refused("send the field of that name in the request")),
    Row("enable_force_include_usage", Refused("send `stream_options.include_usage`")),
    Row(
        "enable_per_request_metrics per_request_spec_decode_metrics=",
        Refused("read `/metrics`, or the log's line for each request", unless="none"),
    ),
    Row(
        "trust_request_chat_template trust_request_mm_kwargs",
        Refused("give `--chat-template` or `--mm-processor-kwargs` for the whole server"),
    ),
    Row(
        "enable_prompt_embeds enable_mm_embeds enable_prompt_token_ids mm_tensor_refs_config=",
        Refused("send text or images, or token ids to `/v1/completions`"),
    ),
    Row(
        "media_io_kwargs= interleave_mm_strings",
        Refused("images are set up by `--mm-processor-kwargs`, and placed by the chat template"),
    ),
    Row(
        "lora_target_modules=... default_mm_loras= enable_prompt_adapter prompt_adapters=...",
        Refused("serve a whole LoRA adapter with `--lora-modules`, and name it in the request"),
    ),
    Row("device_ids=...", Refused("choose devices with the vendor's `*_VISIBLE_DEVICES` variable")),
    Row("nnodes= prefill_context_parallel_size=", Refused(_ONE_COMMAND, unless="1")),
    Row("node_rank=", Refused(_ONE_COMMAND, unless="0")),
    Row(
        """
        headless headless_client_handshake_address= data_parallel_size_local= data_parallel_rank=
        data_parallel_start_rank= data_parallel_hybrid_lb data_parallel_external_lb
        data_parallel_multi_port_external_lb
        """,
        Refused(_ONE_COMMAND),
    ),
    Row(
        "enable_elastic_ep enable_fault_tolerance",
        Refused("ranks are fixed at start-up; `-dp` gives replicas that cover for each other"),
    ),
    Row(
        """
        kv_transfer_config= kv_events_config= ec_transfer_config= ec_events_config=
        ec_manager_config= mm_encoder_only enable_scale_out tokens_only
        """,
        Refused("each server keeps its cache to itself; `--host-cache-bytes` offloads it"),
    ),
    Row("max_num_queued_tokens=", Refused("bound the queue with `--max-queue-length`")),
    Row(
        """
        enable_sleep_mode checkpoint_prepare_on_startup weight_transfer_config= aux_output_config=
        enable_return_routed_experts return_sampling_mask enable_trace_replay
        """,
        Refused("there are no hooks for training: restart to free memory or to change weights"),
    ),
    Row("middleware=", Refused("put it in a reverse proxy; `--api-key` authenticates")),
    Row("enable_ssl_refresh", Refused("restart for a new certificate, or end TLS in a proxy")),
    Row("enable_tokenizer_info_endpoint", Refused("use `/tokenize`, or the tokenizer's files")),
    Row("grpc grpc_port=", Refused("use the HTTP API")),
    Row("omni diffusion_config=", Refused("only models that write text token by token are served")),
)

FLAGS = Table(*_TRANSLATED, *_IGNORED, *_REFUSED)
