"""Families with experts, or with layers that keep a state."""

from collections.abc import Callable
from functools import partial

from hpcdeploy.sizing import blocks
from hpcdeploy.sizing.blocks import attention, experts, feed_forward, plain, rms_norms
from hpcdeploy.sizing.config import Config
from hpcdeploy.sizing.families.parts import (
    FULL,
    LINEAR,
    MOST_LAYERS,
    decoder,
    dense_network,
    depth,
    family,
    layer_kinds,
    windows_of,
)
from hpcdeploy.sizing.model import Block, Model, join


def _after_dense_layers(config: Config, attend: Callable[[int], Block]) -> Model:
    """DeepSeek's plan: a few dense layers, and then routed and shared experts."""
    hidden, width = config.numbers("hidden_size", "moe_intermediate_size")
    sparse = join(
        experts(config, "n_routed_experts", feed_forward(hidden, width, "mlp.experts.0")),
        feed_forward(
            hidden, width * config.number("n_shared_experts", low=0), "mlp.shared_experts"
        ),
    )
    kinds = layer_kinds(
        config,
        "sparse",
        "dense",
        lambda index: index < config.number("first_k_dense_replace", low=0),
        "mlp_layer_types",
    )
    layers = (
        join(rms_norms(hidden), attend(index), dense_network(config) if dense else sparse)
        for index, dense in enumerate(kinds)
    )
    return decoder(config, layers)


@family("glm4_moe")
def _glm4_moe(config: Config) -> Model:
    bias, qk_norm = config.flag("attention_bias", False), config.flag("use_qk_norm", False)
    block = attention(config, bias=bias, output_bias=False, qk_norm=qk_norm)
    return _after_dense_layers(config, lambda _: block)


@family("deepseek_v2", "deepseek_v3", "deepseek_v32", "kimi_k2", "glm4_moe_lite", "mistral4")
def _deepseek(config: Config) -> Model:
    block = blocks.latent_attention(config, indexer=config.get("model_type") == "deepseek_v32")
    return _after_dense_layers(config, lambda _: block)


@family("glm_moe_dsa")
def _glm5(config: Config) -> Model:
    every = config.number("index_topk_freq", 1)
    offset = config.number("index_skip_topk_offset", 2, low=0)
    indexed = layer_kinds(
        config, "shared", "full", lambda i: max(i - offset + 1, 0) % every == 0, "indexer_types"
    )
    return _after_dense_layers(config, lambda i: blocks.latent_attention(config, indexed[i]))


@family("kimi_linear")
def _kimi_linear(config: Config) -> Model:
    config = config.with_aliases(
        n_routed_experts="num_experts",
        n_shared_experts="num_shared_experts",
        num_experts_per_tok="num_experts_per_token",
        max_position_embeddings="model_max_length",
    )
    own = config.required_section("linear_attn_config")
    shape = own.numbers("num_heads", "head_dim", "short_conv_kernel_size")
    linear = blocks.kimi_delta_attention(config.number("hidden_size"), *shape)
    full, counted_from_one = blocks.latent_attention(config), own.indexes("kda_layers") or ()
    return _after_dense_layers(config, lambda i: linear if i + 1 in counted_from_one else full)


@family("minimax_m2")
def _minimax(config: Config) -> Model:
    hidden, width = config.numbers("hidden_size", "intermediate_size")
    heads = sum(config.numbers("num_attention_heads", "num_key_value_heads"))
    one = feed_forward(hidden, width, "block_sparse_moe.experts.0", ("w1", "w3", "w2"))
    layer = join(
        rms_norms(hidden),
        attention(config),
        rms_norms(heads * blocks.head_size(config), 1),
        experts(config, "num_local_experts", one),
    )
    return decoder(config, (layer for _ in depth(config)))


@family("gpt_oss")
def _gpt_oss(config: Config) -> Model:
    config = config.with_defaults(head_dim=64, sliding_window=128)
    hidden, width = config.numbers("hidden_size", "intermediate_size")
    one = feed_forward(hidden, width, "mlp.experts", ("gate_up_proj", "down_proj"), True, saved=7)
    rest = join(
        rms_norms(hidden),
        plain("self_attn.sinks", config.number("num_attention_heads")),
        experts(config, "num_local_experts", one, router_bias=True),
    )
    bias = config.flag("attention_bias", True)
    layers = (
        join(attention(config, bias=bias, window=window, wide_softmax=False), rest)
        for window in windows_of(config, lambda index: index % 2 == 0)
    )
    return decoder(config, layers)


@family("phimoe")
def _phimoe(config: Config) -> Model:
    hidden, width = config.numbers("hidden_size", "intermediate_size")
    one = feed_forward(hidden, width, "block_sparse_moe.experts.0", ("w1", "w3", "w2"))
    rest = join(blocks.layer_norms(hidden), experts(config, "num_local_experts", one))
    bias, head_bias = config.flag("attention_bias", False), config.flag("lm_head_bias", False)
    windows = windows_of(config, lambda _: True)
    layers = (join(attention(config, bias=bias, window=window), rest) for window in windows)
    return decoder(config, layers, False, blocks.layer_norms(hidden, 1), head_bias)


@family("llama4_text")
def _llama4(config: Config) -> Model:
    hidden, small, wide = config.numbers(
        "hidden_size", "intermediate_size", "intermediate_size_mlp"
    )
    step = config.number("interleave_moe_layer_step", 1)
    sparse = config.indexes("moe_layers")
    sparse = set(depth(config)[step - 1 :: step]) if sparse is None else sparse
    # Despite its name, a 1 in this list is a layer with rotary positions. Those are chunked.
    rotary = config.get("no_rope_layers") and config.listed(
        "no_rope_layers", (0, 1), len(depth(config))
    )
    interval = config.number("no_rope_layer_interval", 4)
    chunk = config.with_defaults(attention_chunk_size=8192).number("attention_chunk_size", 0)
    chunked = layer_kinds(
        config,
        FULL,
        "chunked_attention",
        lambda index: bool(rotary[index] if rotary else (index + 1) % interval),
    )

    def layer(index: int) -> Block:
        network = feed_forward(hidden, wide, "feed_forward")
        if index in sparse:
            one = feed_forward(hidden, small, "feed_forward.experts.0")
            shared = feed_forward(hidden, small, "feed_forward.shared_expert")
            network = join(experts(config, "num_local_experts", one), shared)
        bias, window = config.flag("attention_bias", False), chunk if chunked[index] else 0
        return join(rms_norms(hidden), attention(config, bias=bias, window=window), network)

    return decoder(config, map(layer, depth(config)))


def _qwen_network(config: Config, index: int) -> Block:
    if "moe" not in config.get("model_type") and config.get("model_type") != "qwen3_next":
        return dense_network(config)
    dense_layers = config.indexes("mlp_only_layers") or ()
    if index in dense_layers or (index + 1) % config.number("decoder_sparse_step", 1):
        return dense_network(config)
    hidden, width = config.numbers("hidden_size", "moe_intermediate_size")
    key = "num_local_experts" if config.get("num_local_experts") else "num_experts"
    network = experts(config, key, feed_forward(hidden, width, "mlp.experts.0"))
    if shared := config.number("shared_expert_intermediate_size", 0, low=0):
        gate = plain("mlp.shared_expert_gate", hidden)
        return join(network, feed_forward(hidden, shared, "mlp.shared_expert"), gate)
    return network


@family("qwen2", "qwen2_moe", "qwen3", "qwen3_moe")
def _qwen(config: Config) -> Model:
    if not config.flag("use_sliding_window", False):
        config = config.with_values(sliding_window=None)
    if config.get("model_type") == "qwen3":
        config = config.with_defaults(head_dim=128)
    if config.get("model_type").startswith("qwen2"):
        attend = partial(attention, config, bias=config.flag("qkv_bias", True), output_bias=False)
    else:
        attend = partial(attention, config, bias=config.flag("attention_bias", False), qk_norm=True)
    first = config.number("max_window_layers", 28, low=0)
    norms = rms_norms(config.number("hidden_size"))
    layers = (
        join(norms, attend(window=window), _qwen_network(config, index))
        for index, window in enumerate(windows_of(config, lambda index: index >= first))
    )
    return decoder(config, layers)


@family("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
def _qwen_hybrid(config: Config) -> Model:
    config = config.with_defaults(head_dim=256)
    full = attention(config, bias=config.flag("attention_bias", False), qk_norm=True, gated=True)
    linear = blocks.gated_delta_net(config, fused=config.get("model_type") == "qwen3_next")
    interval = config.number("full_attention_interval", 4)
    kinds = layer_kinds(config, FULL, LINEAR, lambda index: (index + 1) % interval > 0)
    norms = rms_norms(config.number("hidden_size"))
    layers = (
        join(norms, linear if is_linear else full, _qwen_network(config, index))
        for index, is_linear in enumerate(kinds)
    )
    return decoder(config, layers)


@family("nemotron_h")
def _nemotron_hybrid(config: Config) -> Model:
    """Each layer is one thing: Mamba, attention, a dense network or experts."""
    config = config.with_aliases(head_dim="attention_head_dim", layer_types="layers_block_type")
    hidden, bias = config.number("hidden_size"), config.flag("mlp_bias", False)

    def network(name: str, key: str, inputs: int = hidden) -> Block:
        return feed_forward(inputs, config.number(key), name, blocks.UNGATED, bias)

    def sparse() -> Block:
        latent = config.number("moe_latent_size", 0)
        one = network("mixer.experts.0", "moe_intermediate_size", latent or hidden)
        shared = network("mixer.shared_experts", "moe_shared_expert_intermediate_size")
        into = blocks.linear("mixer.fc1_latent_proj", latent, hidden)
        back = blocks.linear("mixer.fc2_latent_proj", hidden, latent)
        return join(experts(config, "n_routed_experts", one), shared, Block(into + back))

    mixers: dict[str, Callable[[], Block]] = {
        **dict.fromkeys(("M", "mamba", LINEAR), lambda: blocks.mamba2(config)),
        **dict.fromkeys(("*", "attention", FULL), lambda: attention(config, name="mixer")),
        **dict.fromkeys(("-", "mlp"), lambda: network("mixer", "intermediate_size")),
        **dict.fromkeys(("E", "moe"), sparse),
    }
    key = "layer_types" if config.get("layer_types") else "hybrid_override_pattern"
    if not (kinds := config.listed(key, tuple(mixers))) or len(kinds) > MOST_LAYERS:
        raise config.error(key, f"It must list 1 to {MOST_LAYERS} layers.", "Download it again.")
    return decoder(config, (join(rms_norms(hidden, 1), mixers[kind]()) for kind in kinds))
