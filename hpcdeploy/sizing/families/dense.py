"""Families in which each layer is attention and one feed-forward network, and Mixtral."""

import math
from dataclasses import replace

from hpcdeploy.sizing import blocks
from hpcdeploy.sizing.blocks import attention, experts, feed_forward, rms_norms
from hpcdeploy.sizing.config import Config
from hpcdeploy.sizing.families.parts import (
    decoder,
    dense_network,
    depth,
    family,
    multi_head,
    windows_of,
)
from hpcdeploy.sizing.model import Block, Model, Weight, join


@family("llama", "granite")
def _llama(config: Config) -> Model:
    layer = join(
        rms_norms(config.number("hidden_size")),
        attention(multi_head(config), bias=config.flag("attention_bias", False)),
        dense_network(config, bias=config.flag("mlp_bias", False)),
    )
    return decoder(config, (layer for _ in depth(config)))


@family("mistral", "ministral", "ministral3", "mixtral")
def _mistral(config: Config) -> Model:
    hidden, width = config.numbers("hidden_size", "intermediate_size")
    network = dense_network(config)
    if config.get("model_type") == "mixtral":
        one = feed_forward(hidden, width, "block_sparse_moe.experts.0", ("w1", "w3", "w2"))
        network = experts(config, "num_local_experts", one)
    windows = windows_of(config, lambda _: True)
    return decoder(
        config, (join(rms_norms(hidden), attention(config, window=w), network) for w in windows)
    )


@family("gemma2", "gemma3_text")
def _gemma(config: Config) -> Model:
    if third := config.get("model_type") == "gemma3_text":
        # Google's own files leave out what equals these.
        config = config.with_defaults(
            vocab_size=262208,
            num_attention_heads=8,
            num_key_value_heads=4,
            head_dim=256,
            sliding_window=4096,
            max_position_embeddings=131072,
        )
    config = config.with_defaults(head_dim=256)
    pattern = config.number("sliding_window_pattern", 6) if third else 2
    rest = join(blocks.gemma_norms(config.number("hidden_size")), dense_network(config))
    bias = config.flag("attention_bias", False)
    layers = (
        join(attention(config, bias=bias, qk_norm=third, window=window), rest)
        for window in windows_of(config, lambda index: (index + 1) % pattern > 0)
    )
    return decoder(config, layers, tied=True)


@family("phi")
def _phi(config: Config) -> Model:
    hidden, width = config.numbers("hidden_size", "intermediate_size")
    norm = blocks.layer_norms(hidden, 1)
    qk_norms = 2 if config.flag("qk_layernorm", False) else 0
    layer = join(
        norm,
        attention(multi_head(config), bias=True, output="dense"),
        blocks.layer_norms(blocks.head_size(config), qk_norms),
        feed_forward(hidden, width, "mlp", ("fc1", "fc2"), bias=True, saved=5),
    )
    return decoder(config, (layer for _ in depth(config)), final_norm=norm, head_bias=True)


@family("phi3")
def _phi3(config: Config) -> Model:
    hidden, width = config.numbers("hidden_size", "intermediate_size")
    rest = join(
        rms_norms(hidden), feed_forward(hidden, width, "mlp", ("gate_up_proj", "down_proj"))
    )
    layers = (
        join(attention(multi_head(config), fused="qkv_proj", window=window), rest)
        for window in windows_of(config, lambda _: True)
    )
    return decoder(config, layers)


@family("glm", "glm4")
def _glm(config: Config) -> Model:
    hidden, width = config.numbers("hidden_size", "intermediate_size")
    layer = join(
        rms_norms(hidden, 2 if config.get("model_type") == "glm" else 4),
        attention(config, bias=config.flag("attention_bias", True), output_bias=False),
        feed_forward(hidden, width, "mlp", ("gate_up_proj", "down_proj")),
    )
    return decoder(config, (layer for _ in depth(config)))


@family("nemotron")
def _nemotron(config: Config) -> Model:
    hidden, width = config.numbers("hidden_size", "intermediate_size")
    layer = join(
        blocks.layer_norms(hidden),
        attention(multi_head(config), bias=config.flag("attention_bias", False)),
        feed_forward(hidden, width, "mlp", blocks.UNGATED, config.flag("mlp_bias", False)),
    )
    layers = (layer for _ in depth(config))
    return decoder(config, layers, final_norm=blocks.layer_norms(hidden, 1))


@family("nemotron-nas")
def _nemotron_pruned(config: Config) -> Model:
    """A Llama in which each layer has its own widths, and may lack either half."""
    hidden, heads = config.numbers("hidden_size", "num_attention_heads")

    def half(own: Config) -> Block:
        if own.flag("no_op", False):
            return Block()
        if own.flag("replace_with_linear", False):
            return join(rms_norms(hidden, 1), Block(blocks.linear("linear", hidden, hidden)))
        if own.get("ffn_mult") is None:
            kv_heads = heads // own.number("n_heads_in_group", high=heads)
            block = attention(config.with_values(num_key_value_heads=kv_heads))
        else:
            width = int(2 * own.fraction("ffn_mult") * hidden / 3)
            block = feed_forward(hidden, math.ceil(width / 256) * 256)
        return join(rms_norms(hidden, 1), block)

    layers = (
        join(half(own.required_section("attention")), half(own.required_section("ffn")))
        for own in config.sections("block_configs", len(depth(config)))
    )
    return decoder(config, layers)


@family("falcon")
def _falcon(config: Config) -> Model:
    hidden, heads = config.numbers("hidden_size", "num_attention_heads")
    new, bias = config.flag("new_decoder_architecture", False), config.flag("bias", False)
    kv_heads = 1 if config.flag("multi_query", True) else heads
    if new:
        kv_heads = config.number("num_kv_heads", heads)
        config.quotient("num_kv_heads", heads, kv_heads, "the number of attention heads")
    norms = 2
    if config.flag("parallel_attn", True):
        norms = config.number("num_ln_in_parallel_attn", 2 if new else 1)
    width = config.number("ffn_hidden_size", 4 * hidden)
    layer = join(
        blocks.layer_norms(hidden, norms),
        attention(
            config.with_values(num_key_value_heads=kv_heads),
            bias=bias,
            name="self_attention",
            fused="query_key_value",
            output="dense",
        ),
        feed_forward(hidden, width, "mlp", ("dense_h_to_4h", "dense_4h_to_h"), bias),
        blocks.dropout(hidden, config.get("hidden_dropout")),
    )
    return decoder(config, (layer for _ in depth(config)), True, blocks.layer_norms(hidden, 1))


@family("gpt2")
def _gpt2(config: Config) -> Model:
    config = config.with_aliases(
        hidden_size="n_embd",
        num_hidden_layers="n_layer",
        num_attention_heads="n_head",
        num_key_value_heads="n_head",
        max_position_embeddings="n_positions",
    )
    hidden, positions = config.numbers("hidden_size", "max_position_embeddings")
    # gelu_new is written out in Python, and each of its steps keeps a tensor.
    saved = 5 if config.get("activation_function", "gelu_new") == "gelu_new" else 2
    width = config.number("n_inner", 4 * hidden)
    layer = join(
        blocks.layer_norms(hidden),
        attention(
            config, bias=True, name="attn", fused="c_attn", output="c_proj", wide_softmax=False
        ),
        feed_forward(hidden, width, "mlp", ("c_fc", "c_proj"), True, saved),
        blocks.dropout(hidden, config.get("resid_pdrop", 0.1)),
    )
    model = decoder(config, (layer for _ in depth(config)), True, blocks.layer_norms(hidden, 1))
    return replace(model, first=(*model.first, Weight("positions", positions, hidden)))


@family("opt")
def _opt(config: Config) -> Model:
    hidden, positions = config.numbers("hidden_size", "max_position_embeddings")
    bias = config.flag("enable_bias", True)
    norm = blocks.layer_norms(hidden, 1)
    if not config.flag("layer_norm_elementwise_affine", True):
        norm = norm._replace(weights=())
    # ReLU keeps its result alone, and that is the next matrix's input too.
    saved = 1 if config.get("activation_function", "relu") == "relu" else 2
    layer = join(
        norm,
        attention(multi_head(config), bias=bias, output="out_proj"),
        norm,
        feed_forward(hidden, config.number("ffn_dim"), "", ("fc1", "fc2"), bias, saved),
        blocks.dropout(hidden, config.get("dropout", 0.1)),
    )
    if not config.flag("do_layer_norm_before", True) or config.get("_remove_final_layer_norm"):
        norm = Block()
    width = config.number("word_embed_proj_dim", hidden)
    narrow = config.with_values(hidden_size=width)
    model = decoder(narrow, (layer for _ in depth(config)), True, norm)
    # Positions start at 2. A narrower table is projected in and out.
    extra = positions + 2 + (2 * width if width != hidden else 0)
    return replace(model, hidden=hidden, first=(*model.first, Weight("positions", extra, hidden)))
