"""Settings of vLLM, OpenAI's API and transformers that we do not have, for Python and the server alike.

Each is accepted with a value that cannot change an answer, and is otherwise refused with its advice.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Foreign(NamedTuple):
    advice: str
    harmless: tuple[Any, ...] = ()  # values, or types of which every value is harmless

    def accepts(self, value: object) -> bool:
        is_plain = isinstance(value, int | float | str | list | dict)
        return value is None or any(
            isinstance(value, one) if isinstance(one, type) else is_plain and value == one
            for one in self.harmless
        )


Table = Mapping[str, Foreign]


def _refused(names: str, advice: str, *harmless: Any) -> dict[str, Foreign]:
    return dict.fromkeys(names.split(), Foreign(advice, harmless))


def _ignored(names: str, kind: type = object) -> dict[str, Foreign]:
    return _refused(names, "leave it out, since it cannot change an answer", kind)


_BEAMS = "there is no beam search, so sample n answers and compare their logprobs"
_FORMAT = "use structured_outputs, with one of choice, regex, json, json_object or grammar"
_LORA = "load one model for each adapter, as in LLM(base, adapter=folder)"
_TOOLS = "describe the tools in a system message, and parse the answer's text"
_LEAVE = "leave it out"

# transformers' spellings of settings that we do have.
RENAMED = {
    "max_new_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "num_return_sequences": "n",
    "eos_token_id": "stop_token_ids",
    "stop_strings": "stop",
    "stop_sequences": "stop",
    "bad_words_ids": "bad_words",
    "sequence_bias": "logit_bias",
    "output_scores": "logprobs",
    "top_logprobs": "logprobs",
    "num_frames": "nframes",
    "torch_dtype": "dtype",
    "device_map": "device",
    "max_seq_len": "max_model_len",
}

# In SamplingParams, and in a request to the server.
SAMPLING: Table = {
    **_ignored("spaces_between_special_tokens flat_logprobs skip_clone", bool),
    **_ignored("stream_interval output_text_buffer_length", int),
    **_ignored("pad_token_id use_cache"),
    **_refused("do_sample", "give temperature=0 for greedy decoding, or a temperature above 0 to sample"),
    **_refused("best_of num_beams num_beam_groups length_penalty", _BEAMS, 1),
    **_refused("use_beam_search early_stopping", _BEAMS, False),
    **_refused("max_length", "give max_tokens, which does not count the prompt"),
    **_refused("min_length", "give min_tokens, which does not count the prompt", 0),
    **_refused("typical_p", "use top_p or min_p", 1),
    **_refused("no_repeat_ngram_size repetition_detection", "use repetition_penalty", 0),
    **_refused("guided_decoding allowed_token_ids", _FORMAT),
    **_refused("logits_processors logits_processor suppress_tokens", "use logit_bias or bad_words", []),
    **_refused("stopping_criteria", "use stop or stop_token_ids"),
    **_refused("truncate_prompt_tokens truncation_side", "shorten the prompt, or lower max_pixels"),
    **_refused("logprob_token_ids", "in Python, logprobs=-1 gives every token's logprob"),
    **_refused("prompt_logprob_token_ids prompt_logprob_start", "in Python, use prompt_logprobs"),
    **_refused("output_kind streamer", "use llm.stream, or stream=true on the server"),
    **_refused("output_attentions", "call attention() on the result", False),
    **_refused("output_hidden_states", "use capture=", False),
    **_refused("skip_reading_prefix_cache", "load the model with enable_prefix_caching=False", False),
    **_refused("thinking_token_budget", "use max_tokens"),
    **_refused("extra_args", _LEAVE, {}),
    **_refused("watermarking trace_decode_token_ids routed_experts_prompt_start", _LEAVE, False),
}

# In `generate` and `chat`, and in a request to the server.
CALL: Table = {
    **_refused("lora_request", _LORA),
    **_refused("priority", "requests run in the order of their arrival, so leave it out", 0),
    **_refused("tools functions", _TOOLS, []),
    **_refused("chat_template", "write the prompt yourself and send it as a raw prompt"),
    **_refused("chat_template_content_format", "the template gets the form that it reads", "auto", "openai"),
    **_refused("tokenization_kwargs", "tokenize the prompt yourself, and send its token ids", {}),
    **_refused("guided_options_request", _FORMAT),
}

# Only in a request to the server.
REQUEST: Table = {
    **_ignored("prompt_cache_key prompt_cache_retention service_tier request_id session_id", str),
    **_ignored("metadata prompt_cache_options", dict),
    **_ignored("parallel_tool_calls", bool),
    **_refused("tool_choice function_call", _TOOLS, "none", "auto"),
    **_refused("guided_json guided_regex guided_choice guided_grammar structural_tag", _FORMAT),
    **_refused("guided_decoding_backend guided_whitespace_pattern", _FORMAT),
    **_refused("modalities audio", "the answer is always text, so leave it out", ["text"]),
    **_refused("reasoning_effort", "use enable_thinking in chat_template_kwargs", "none"),
    **_refused("verbosity", "say in the prompt how long the answer should be", "none"),
    **_refused("documents", "put their text in a message", []),
    **_refused("echo return_prompt_text", "return_token_ids gives the prompt's tokens", False),
    **_refused("return_tokens_as_token_ids return_token_offsets", "use return_token_ids", False),
    **_refused("prompt_logprobs", "ask for them in Python, with SamplingParams"),
    **_refused("prompt_embeds", "send text or token ids"),
    **_refused("add_special_tokens", "write the special tokens into a raw prompt", False),
    **_refused("cache_salt", "all clients share one cache, unless the server has --no-enable-prefix-caching"),
    **_refused("suffix", _LEAVE, ""),
    **_refused("mm_payload", _LEAVE, "tensors"),
    **_refused("store return_weight_versions return_mm_kwargs", _LEAVE, False),
    **_refused("vllm_xargs kv_transfer_params ec_transfer_params", _LEAVE, {}),
    **_refused("moderation prediction web_search_options", _LEAVE),
}
STREAM_OPTIONS: Table = {
    **_refused("continuous_usage_stats", "include_usage gives the usage at the end", False),
    **_refused("include_obfuscation", _LEAVE, False),
}

# In `LLM`.
ENGINE: Table = {
    # These choose how vLLM logs, loads, compiles, caches and schedules.
    **_ignored(
        """
        disable_log_stats disable_log_requests use_tqdm_on_load log_level logging_config served_model_name
        max_logprobs allowed_local_media_path code_revision low_cpu_mem_usage ignore_patterns
        safetensors_load_strategy max_parallel_loading_workers model_loader_extra_config
        compilation_config optimization_level performance_mode cudagraph_capture_sizes
        max_cudagraph_capture_size max_seq_len_to_capture attention_backend attn_implementation
        disable_cascade_attn enable_flashinfer_autotune disable_custom_all_reduce
        distributed_executor_backend enable_expert_parallel swap_space block_size prefix_caching_hash_algo
        enable_chunked_prefill disable_chunked_mm_input long_prefill_token_threshold async_scheduling
        num_scheduler_steps disable_async_output_proc stream_interval disable_hybrid_kv_cache_manager
        mm_encoder_tp_mode mm_encoder_attn_backend mm_processor_cache_gb mm_processor_cache_type
        mm_shm_cache_max_object_size_mb disable_mm_preprocessor_cache skip_mm_profiling encoder_cache_size
        renderer_num_workers
        """
    ),
    **_refused("task runner", "these models only generate text", "generate", "auto"),
    **_refused("convert pooler_config", "use capture= to read hidden states", "auto", "none"),
    **_refused("tokenizer_revision", "download that revision, and give its folder as tokenizer"),
    **_refused("tokenizer_mode", "the checkpoint's own tokenizer is used", "auto", "hf", "slow"),
    **_refused("skip_tokenizer_init", "send prompt_token_ids, with detokenize=False", False),
    **_refused("chat_template chat_template_config", "save it in the model's folder, as chat_template.jinja"),
    **_refused("hf_config_path rope_scaling rope_theta", "give the changes as hf_overrides", {}),
    **_refused("load_format config_format", "the format is read from the checkpoint", "auto", "safetensors"),
    **_refused("download_dir cache_dir", "set the environment variable HF_HUB_CACHE"),
    **_refused("hf_token token", "set the environment variable HF_TOKEN", True),
    **_refused("generation_config", "give SamplingParams with each call", "auto"),
    **_refused("override_generation_config", "give SamplingParams with each call", {}),
    **_refused("enable_lora max_loras max_lora_rank max_cpu_loras lora_dtype default_mm_loras", _LORA, False),
    **_refused(
        "quantization_config load_in_4bit load_in_8bit",
        "use quantization='int8' or 'int4', or load a GPTQ, AWQ or FP8 checkpoint",
        False,
    ),
    **_refused("kv_cache_dtype", "the KV cache has the dtype of the arithmetic, so set dtype", "auto"),
    **_refused("cpu_offload_gb offload_group_size", "use a 4-bit checkpoint or tensor_parallel_size", 0),
    **_refused("pipeline_parallel_size decode_context_parallel_size", "use tensor_parallel_size", 1),
    **_refused("data_parallel_size", "run a sweep with executor='ray'", 1),
    **_refused("device_ids", "use device, or set CUDA_VISIBLE_DEVICES"),
    **_refused("num_gpu_blocks_override", "use kv_cache_memory_bytes"),
    **_refused("scheduling_policy", "requests run in the order of their arrival", "fcfs"),
    **_refused("logprobs_mode", "logprobs are always of the raw distribution", "raw_logprobs"),
    **_refused("logits_processors", "use logit_bias or bad_words", []),
    **_refused("structured_outputs_config guided_decoding_backend", _FORMAT, "auto"),
    **_refused("enable_prompt_embeds enable_mm_embeds", "send text and pictures", False),
    **_refused("language_model_only", "use limit_mm_per_prompt={'image': 0, 'video': 0}", False),
    **_refused("video_pruning_rate", "lower fps or total_pixels", 0),
    **_refused("enable_sleep_mode", "close() frees the model's memory", False),
    **_refused("allowed_media_domains", "LLM reads any URL that you give it, so check them first"),
    **_refused("reasoning_parser", "reasoning is always read from between <think> tags", "qwen3"),
    **_refused("speculative_config spec_method spec_model spec_tokens", _LEAVE),
    **_refused("attention_config profiler_config kv_transfer_config", _LEAVE),
    **_refused("enable_return_routed_experts return_sampling_mask", _LEAVE, False),
}

EVERY_NAME: Table = {**ENGINE, **REQUEST, **CALL, **SAMPLING}
