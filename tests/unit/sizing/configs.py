"""Small configurations of every family, with the switches that change a count."""

_BASE = {"vocab_size": 1000, "hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 8}
_GATED = {**_BASE, "intermediate_size": 704, "num_key_value_heads": 2}
_GPT2 = {
    "model_type": "gpt2",
    "vocab_size": 1000,
    "n_embd": 256,
    "n_layer": 4,
    "n_head": 8,
    "n_positions": 256,
}
# On the CPU, dropout inside attention turns the fused kernel off.
_GPT2 |= {"attn_pdrop": 0}
_OPT = {**_BASE, "model_type": "opt", "ffn_dim": 1024, "max_position_embeddings": 256}
_DEEPSEEK = {
    **_GATED,
    "model_type": "deepseek_v3",
    "num_key_value_heads": 8,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 48,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 128,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
}
SMALL = {
    "llama": {**_GATED, "model_type": "llama"},
    "llama-biased-tied": {
        **_GATED,
        "model_type": "llama",
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
        "head_dim": 48,
    },
    "mistral": {**_GATED, "model_type": "mistral", "sliding_window": None},
    "mistral-windowed": {**_GATED, "model_type": "mistral", "sliding_window": 112},
    "mixtral": {
        **_GATED,
        "model_type": "mixtral",
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
    },
    "qwen2": {**_GATED, "model_type": "qwen2"},
    "gemma2": {**_GATED, "model_type": "gemma2", "head_dim": 64, "sliding_window": 96},
    "falcon": {**_BASE, "model_type": "falcon"},
    "falcon-new": {
        **_BASE,
        "model_type": "falcon",
        "new_decoder_architecture": True,
        "num_kv_heads": 2,
    },
    "falcon-serial": {
        **_BASE,
        "model_type": "falcon",
        "multi_query": False,
        "parallel_attn": False,
        "bias": True,
    },
    "gpt2": _GPT2,
    "opt": _OPT,
    "opt-projected": {**_OPT, "word_embed_proj_dim": 128, "do_layer_norm_before": False},
    "deepseek": _DEEPSEEK,
    "deepseek-full-queries": {**_DEEPSEEK, "q_lora_rank": None, "attention_bias": True},
}

_WIDE = {**_GATED, "head_dim": 48, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_ROUTED = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
_SHARED = {**_ROUTED, "shared_expert_intermediate_size": 160}
_DELTA = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "linear_conv_kernel_dim": 4,
}
_GLM_EXPERTS = {
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 96,
    "n_routed_experts": 8,
    "n_shared_experts": 2,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
}
_INDEXER = {"index_n_heads": 4, "index_head_dim": 32, "index_topk": 64}
_MAMBA = {
    **_WIDE,
    "model_type": "nemotron_h",
    "mamba_num_heads": 8,
    "mamba_head_dim": 40,
    "ssm_state_size": 16,
    "n_groups": 2,
    "conv_kernel": 4,
    "chunk_size": 64,
}
_MAMBA_EXPERTS = {
    **_MAMBA,
    "hybrid_override_pattern": "ME*E",
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 96,
    "moe_shared_expert_intermediate_size": 160,
}
SMALL |= {
    "qwen2_moe": {**_GATED, **_SHARED, "model_type": "qwen2_moe"},
    "qwen3": {**_WIDE, "model_type": "qwen3"},
    "qwen3-biased-windowed": {
        **_WIDE,
        "model_type": "qwen3",
        "attention_bias": True,
        "use_sliding_window": True,
        "sliding_window": 112,
        "max_window_layers": 2,
    },
    "qwen3_moe": {**_WIDE, **_ROUTED, "model_type": "qwen3_moe", "mlp_only_layers": [1]},
    "qwen3_next": {**_WIDE, **_SHARED, **_DELTA, "model_type": "qwen3_next"},
    "qwen3_5_text": {**_WIDE, **_DELTA, "model_type": "qwen3_5_text"},
    "qwen3_5_moe_text": {
        **_WIDE,
        **_SHARED,
        **_DELTA,
        "model_type": "qwen3_5_moe_text",
        "full_attention_interval": 2,
    },
    "gemma3_text": {
        **_WIDE,
        "model_type": "gemma3_text",
        "sliding_window": 112,
        "sliding_window_pattern": 2,
    },
    "llama4_text": {
        **_WIDE,
        "model_type": "llama4_text",
        "intermediate_size": 96,
        "intermediate_size_mlp": 704,
        "num_local_experts": 4,
        "num_experts_per_tok": 1,
        "interleave_moe_layer_step": 2,
        "attention_chunk_size": 112,
    },
    "phi": {**_GATED, "model_type": "phi", "qk_layernorm": True},
    "phi3": {**_WIDE, "model_type": "phi3", "head_dim": 32},
    "phimoe": {
        **_GATED,
        "model_type": "phimoe",
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "attention_bias": True,
        "lm_head_bias": True,
    },
    "gpt_oss": {
        **_WIDE,
        "model_type": "gpt_oss",
        "intermediate_size": 96,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "sliding_window": 112,
    },
    "glm": {**_WIDE, "model_type": "glm"},
    "glm4": {**_WIDE, "model_type": "glm4"},
    "glm4_moe": {
        **_WIDE,
        **_GLM_EXPERTS,
        "model_type": "glm4_moe",
        "use_qk_norm": True,
        "attention_bias": True,
    },
    "glm4_moe_lite": {**_DEEPSEEK, "model_type": "glm4_moe_lite"},
    "glm_moe_dsa": {**_DEEPSEEK, **_INDEXER, "model_type": "glm_moe_dsa", "index_topk_freq": 2},
    "deepseek_v32": {**_DEEPSEEK, **_INDEXER, "model_type": "deepseek_v32"},
    "kimi_linear": {
        **{key: value for key, value in _DEEPSEEK.items() if not key.startswith("n_")},
        "model_type": "kimi_linear",
        "q_lora_rank": None,
        "num_experts": 8,
        "num_shared_experts": 1,
        "pad_token_id": 0,
        "linear_attn_config": {
            "head_dim": 24,
            "num_heads": 4,
            "short_conv_kernel_size": 4,
            "kda_layers": [1, 2, 3],
            "full_attn_layers": [4],
        },
    },
    "ministral3": {**_WIDE, "model_type": "ministral3"},
    "mistral4": {**_DEEPSEEK, "model_type": "mistral4"},
    "nemotron": {**_WIDE, "model_type": "nemotron"},
    "nemotron_h": {**_MAMBA, "hybrid_override_pattern": "M-*M"},
    "nemotron_h-experts": _MAMBA_EXPERTS,
    "nemotron_h-latent-experts": {**_MAMBA_EXPERTS, "moe_latent_size": 64},
}

_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 80,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "image_size": 56,
    "patch_size": 14,
}
_QWEN_TOWER = {
    "depth": 3,
    "hidden_size": 32,
    "intermediate_size": 80,
    "num_heads": 2,
    "out_hidden_size": 256,
    "num_position_embeddings": 49,
    "deepstack_visual_indexes": [0, 1],
}


def _seeing(model_type, text, tower, text_keys=None, **keys):
    text_config = SMALL[text] | (text_keys or {})
    return {"model_type": model_type, "text_config": text_config, "vision_config": tower, **keys}


WITH_VISION = {
    "gemma3": _seeing("gemma3", "gemma3_text", _TOWER, mm_tokens_per_image=4),
    "mistral3": _seeing(
        "mistral3", "ministral3", {**_TOWER, "model_type": "pixtral"}, tie_word_embeddings=False
    ),
    "llama4": _seeing(
        "llama4",
        "llama4_text",
        {**_TOWER, "projector_input_dim": 40, "projector_output_dim": 40, "vision_output_dim": 40},
    ),
    "qwen2_5_vl": _seeing("qwen2_5_vl", "qwen2", _QWEN_TOWER, {"model_type": "qwen2_5_vl_text"}),
    "qwen3_vl": _seeing("qwen3_vl", "qwen3", _QWEN_TOWER, {"model_type": "qwen3_vl_text"}),
    "qwen3_vl_moe": _seeing(
        "qwen3_vl_moe", "qwen3_moe", _QWEN_TOWER, {"model_type": "qwen3_vl_moe_text"}
    ),
    "qwen3_5": _seeing("qwen3_5", "qwen3_5_text", _QWEN_TOWER, tie_word_embeddings=True),
    "qwen3_5_moe": _seeing("qwen3_5_moe", "qwen3_5_moe_text", _QWEN_TOWER),
    # Unlike their plain forms, these have no switch for the size of a head, or for its norm.
    "glm4v": _seeing("glm4v", "glm4", _QWEN_TOWER, {"model_type": "glm4v_text", "head_dim": 32}),
    "glm4v_moe": _seeing(
        "glm4v_moe", "glm4_moe", _QWEN_TOWER, {"model_type": "glm4v_moe_text", "use_qk_norm": False}
    ),
    "kimi_k25": _seeing(
        "kimi_k25", "deepseek", _TOWER, projection_hidden_size=32, tie_word_embeddings=False
    ),
}
