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
    "mistral-windowed": {**_GATED, "model_type": "mistral", "sliding_window": 96},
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
