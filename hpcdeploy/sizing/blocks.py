"""The parts that layers are made of, with the tensors and names that checkpoints give them.

`Saved` follows transformers' modules. RMSNorm keeps its input at 32 bits and two results, LayerNorm
its input and its result. Attention keeps queries, keys, values and output. A gated feed-forward
network keeps four tensors of its width.
"""

from collections.abc import Sequence

from hpcdeploy.sizing.config import Config
from hpcdeploy.sizing.model import Block, Cache, Experts, Saved, Split, Weight, join

GATED = ("gate_proj", "up_proj", "down_proj")
UNGATED = ("up_proj", "down_proj")


def linear(
    name: str, outputs: int, inputs: int, split: Split | None = None, bias: bool = False
) -> tuple[Weight, ...]:
    matrix = Weight(name, outputs, inputs, True, split)
    return (matrix, Weight(f"{name}.bias", outputs)) if bias else (matrix,)


def plain(name: str, parameters: int) -> Block:
    return Block((Weight(name, parameters),))


def rms_norms(hidden: int, count: int = 2) -> Block:
    return plain("norm", count * hidden)._replace(
        saved=Saved(2 * count * hidden, 0, count * hidden)
    )


def gemma_norms(hidden: int) -> Block:
    """Four, computed wholly at 32 bits."""
    return plain("norm", 4 * hidden)._replace(saved=Saved(whole=2 * hidden, wide=8 * hidden))


def layer_norms(hidden: int, count: int = 2) -> Block:
    return plain("norm", 2 * count * hidden)._replace(saved=Saved(whole=2 * count * hidden))


def dropout(hidden: int, rate: object) -> Block:
    return Block(saved=Saved(masks=2 * hidden if rate else 0))


def head_size(config: Config) -> int:
    hidden, heads = config.numbers("hidden_size", "num_attention_heads")
    return config.number("head_dim", 0) or config.quotient(
        "num_attention_heads", hidden, heads, "the hidden size"
    )


def attention(
    config: Config,
    *,
    bias: bool = False,
    output_bias: bool | None = None,
    qk_norm: bool = False,
    gated: bool = False,
    window: int = 0,
    name: str = "self_attn",
    fused: str | None = None,
    output: str = "o_proj",
    wide_softmax: bool = True,
) -> Block:
    """Multi-head, grouped-query or multi-query. `fused` names one matrix for q, k and v."""
    hidden, heads, kv_heads = config.numbers(
        "hidden_size", "num_attention_heads", "num_key_value_heads"
    )
    size = head_size(config)
    config.quotient("num_key_value_heads", heads, kv_heads, "the number of attention heads")
    width, keys = heads * size, kv_heads * size
    queries = 2 * width if gated else width
    if fused:
        weights = linear(f"{name}.{fused}", queries + 2 * keys, hidden, "outputs", bias)
    else:
        weights = (
            *linear(f"{name}.q_proj", queries, hidden, "outputs", bias),
            *linear(f"{name}.k_proj", keys, hidden, "kv_heads", bias),
            *linear(f"{name}.v_proj", keys, hidden, "kv_heads", bias),
        )
    output_bias = bias if output_bias is None else output_bias
    weights += linear(f"{name}.{output}", hidden, width, "inputs", output_bias)
    saved = 2 * queries + 2 * keys
    if qk_norm:
        weights += (Weight(f"{name}.qk_norm", 2 * size),)
        saved += 3 * (width + keys)
    return Block(
        weights,
        Saved(split=saved, scores=heads, wide_scores=heads if wide_softmax else 0),
        Cache(2 * keys, kv_heads, 2 * width, window),
        heads=(heads,),
    )


def latent_attention(config: Config, indexer: bool = False) -> Block:
    """DeepSeek's. An indexer chooses the tokens to attend to, and caches keys of its own."""
    hidden, heads, latent = config.numbers("hidden_size", "num_attention_heads", "kv_lora_rank")
    keys, rotary, values = config.numbers("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    bias = config.flag("attention_bias", False)
    queries = heads * (keys + rotary)
    # null means no low-rank queries, and a missing key is refused.
    rank = 0 if config.get("q_lora_rank", "missing") is None else config.number("q_lora_rank")
    if rank:
        weights = linear("self_attn.q_a_proj", rank, hidden, bias=bias)
        weights += linear("self_attn.q_b_proj", queries, rank, "outputs")
    else:
        weights = linear("self_attn.q_proj", queries, hidden, "outputs")
    weights += (
        *linear("self_attn.kv_a_proj_with_mqa", latent + rotary, hidden, bias=bias),
        *linear("self_attn.kv_b_proj", heads * (keys + values), latent, "outputs"),
        *linear("self_attn.o_proj", hidden, heads * values, "inputs", bias),
    )
    cached = latent + rotary
    if indexer:
        index_heads, size = config.numbers("index_n_heads", "index_head_dim")
        weights += (
            *linear("self_attn.indexer.wq_b", index_heads * size, rank),
            *linear("self_attn.indexer.wk", size, hidden),
            Weight("self_attn.indexer.weights_proj", index_heads * hidden + 2 * size),
        )
        cached += size
    saved = Saved(split=2 * queries + heads * (keys + 2 * values), scores=heads, wide_scores=heads)
    # Every head reads the whole latent, so no rank can do without it.
    cache = Cache(cached, 1, queries + heads * values)
    return join(Block(weights, saved, cache, heads=(heads,)), rms_norms(rank + latent, 1))


def _recurrent(
    weights: Sequence[Weight], channels: int, kernel: int, state: int, heads: tuple[int, ...]
) -> Block:
    """A short convolution, whose inputs are kept at 16 bits, before a state at 32."""
    # A fused kernel keeps a few tensors as wide as the convolution, and a state for every 64 tokens.
    return Block(
        (*weights, Weight("conv1d", channels * kernel)),
        Saved(split=6 * channels + state / 64),
        state=2 * channels * kernel + 4 * state,
        heads=heads,
    )


def gated_delta_net(config: Config, fused: bool) -> Block:
    """Qwen's linear attention."""
    hidden, kernel = config.numbers("hidden_size", "linear_conv_kernel_dim")
    key_heads, key_size = config.numbers("linear_num_key_heads", "linear_key_head_dim")
    heads, size = config.numbers("linear_num_value_heads", "linear_value_head_dim")
    values = heads * size
    channels = 2 * key_heads * key_size + values
    inputs = {"qkv": channels, "z": values, "b": heads, "a": heads}
    if fused:
        inputs = {"qkvz": channels + values, "ba": 2 * heads}
    weights = [
        Weight(f"linear_attn.in_proj_{name}", outputs, hidden, True, "outputs")
        for name, outputs in inputs.items()
    ]
    weights += linear("linear_attn.out_proj", hidden, values, "inputs")
    weights.append(Weight("linear_attn.norm", 2 * heads + size))
    return _recurrent(weights, channels, kernel, values * key_size, (key_heads, heads))


def kimi_delta_attention(hidden: int, heads: int, size: int, kernel: int) -> Block:
    width = heads * size
    weights = [Weight(f"self_attn.{name}_proj", width, hidden, True, "outputs") for name in "qkv"]
    for gate in "fg":
        weights += linear(f"self_attn.{gate}_a_proj", size, hidden)
        weights += linear(f"self_attn.{gate}_b_proj", width, size, "outputs")
    weights += linear("self_attn.b_proj", heads, hidden, "outputs")
    weights += linear("self_attn.o_proj", hidden, width, "inputs")
    weights.append(Weight("self_attn.o_norm", width + heads + size))
    return _recurrent(weights, 3 * width, kernel, width * size, (heads,))


def mamba2(config: Config) -> Block:
    hidden, heads, size = config.numbers("hidden_size", "mamba_num_heads", "mamba_head_dim")
    groups, state, kernel = config.numbers("n_groups", "ssm_state_size", "conv_kernel")
    width, bias = heads * size, config.flag("use_bias", False)
    channels = width + 2 * groups * state
    weights = (
        *linear("mixer.in_proj", width + channels + heads, hidden, "outputs", bias),
        *linear("mixer.out_proj", hidden, width, "inputs", bias),
        Weight("mixer.norm", width + 3 * heads),
        Weight("mixer.conv1d.bias", channels if config.flag("use_conv_bias", True) else 0),
    )
    # vLLM copies a single group to every rank.
    divided = (heads, groups) if groups > 1 else (heads,)
    return _recurrent(weights, channels, kernel, width * state, divided)


def feed_forward(
    hidden: int,
    width: int,
    name: str = "mlp",
    matrices: Sequence[str] = GATED,
    bias: bool = False,
    saved: int | None = None,
) -> Block:
    """The last of `matrices` leads back to `hidden`. `saved` counts tensors of its width."""
    if not width:
        return Block()
    *ups, down = (f"{name}.{matrix}".lstrip(".") for matrix in matrices)
    widths = {up: 2 * width if "gate_up" in up else width for up in ups}
    weights = [w for up in ups for w in linear(up, widths[up], hidden, "outputs", bias)]
    weights += linear(down, hidden, width, "inputs", bias)
    return Block(tuple(weights), Saved(split=saved * width if saved else 2 * sum(widths.values())))


def experts(config: Config, key: str, one: Block, router_bias: bool = False) -> Block:
    """A router, and as many copies of `one` as `key` says."""
    hidden, total, used = config.numbers("hidden_size", key, "num_experts_per_tok")
    if used > total:
        raise config.error(
            "num_experts_per_tok", f"A token cannot use {used} of {total} experts.", "Correct it."
        )
    router = Weight("router", total, hidden + 1 if router_bias else hidden)
    return Block(
        (router, *(weight._replace(experts=total) for weight in one.weights)),
        Saved(whole=3 * hidden * used, split=one.saved.split * used),
        experts=Experts(total, used),
    )
