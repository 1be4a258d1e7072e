"""The shape and the exact parameter count of each family, as transformers builds it.

`Saved` follows its modules too. RMSNorm keeps its input at 32 bits and two results, LayerNorm its
input and its result. Attention keeps queries, keys, values and output. A gated feed-forward layer
keeps four tensors of its width.
"""

from collections.abc import Callable

from hpcdeploy.sizing.config import Config
from hpcdeploy.sizing.model import Experts, Model, Saved


def read_model(config: Config) -> Model:
    family = config.get("model_type")
    if not isinstance(family, str) or family not in _FAMILIES:
        message = f"The architecture {family!r} is not known." if family else "The key is missing."
        raise config.error(
            "model_type",
            message,
            f"Known are {', '.join(_FAMILIES)}. For an estimate give a size, as 70B.",
        )
    return _FAMILIES[family](config)._replace(family=family)


def _skeleton(config: Config, keys: tuple[str, str, str], tied: bool) -> Model:
    """What all families share. `keys` are theirs for layers, width and heads."""
    layers, hidden, heads, vocabulary = map(config.number, (*keys, "vocab_size"))
    table = vocabulary * hidden
    head = 0 if config.flag("tie_word_embeddings", tied) else table
    longest = config.number("max_position_embeddings", 0) or None
    return Model(
        "", layers, hidden, heads, vocabulary, table, head, 0, 0, 0, 0, Saved(0, 0), longest
    )


_USUAL = ("num_hidden_layers", "hidden_size", "num_attention_heads")


def _with_attention(
    config: Config, model: Model, kv_heads: int, kv_key: str, head_size: int | None = None
) -> Model:
    heads_key = "n_head" if config.get("n_head") else "num_attention_heads"
    head_size = head_size or config.quotient(
        heads_key, model.hidden, model.heads, "the hidden size"
    )
    config.quotient(kv_key, model.heads, kv_heads, "the number of attention heads")
    width = model.heads * head_size
    return model._replace(
        kv_values=2 * kv_heads * head_size, kv_heads=kv_heads, attention_width=2 * width
    )


def _llama_like(config: Config) -> Model:
    family = config.get("model_type")
    model = _skeleton(config, _USUAL, tied=family == "gemma2")
    # Only Llama's default follows from other keys. The others' are constants, and a missing key is
    # likelier a mistake.
    kv_heads = config.number("num_key_value_heads", model.heads if family == "llama" else None)
    head_size = config.number("head_dim", None if family == "gemma2" else 0)
    model = _with_attention(config, model, kv_heads, "num_key_value_heads", head_size)
    h, f, layers = model.hidden, config.number("intermediate_size"), model.layers

    attention = h * (model.attention_width + model.kv_values)
    if family == "qwen2":
        attention += model.attention_width // 2 + model.kv_values
    elif family in ("llama", "gemma2") and config.flag("attention_bias", False):
        attention += model.attention_width // 2 + model.kv_values + h
    feed_forward = 3 * h * f + (
        2 * f + h if family == "llama" and config.flag("mlp_bias", False) else 0
    )
    saved = Saved(whole=4 * h, split=model.attention_width + model.kv_values + 4 * f, wide=2 * h)
    if family == "gemma2":
        # Four norms, computed wholly at 32 bits.
        saved = saved._replace(whole=2 * h, wide=8 * h)
    if family == "mixtral":
        experts = _experts(config, "num_local_experts", layers * feed_forward)
        model, feed_forward = model._replace(experts=experts), experts.total * (feed_forward + h)
        saved = saved._replace(
            whole=saved.whole + 3 * h * experts.used, split=saved.split + 4 * f * (experts.used - 1)
        )
    norms = 4 if family == "gemma2" else 2
    model = model._replace(body=layers * (attention + feed_forward + norms * h) + h, saved=saved)
    return _with_window(config, model)


def _experts(config: Config, key: str, parameters_of_one: int) -> Experts:
    count, used = config.number(key), config.number("num_experts_per_tok")
    if used > count:
        raise config.error(
            "num_experts_per_tok", f"A token cannot use {used} of {count} experts.", "Correct it."
        )
    return Experts(count, used, count * parameters_of_one)


def _with_window(config: Config, model: Model) -> Model:
    family, window = config.get("model_type"), config.number("sliding_window", 0, low=0)
    if (
        family == "llama"
        or not window
        or (family == "qwen2" and not config.flag("use_sliding_window", False))
    ):
        return model
    windowed = model.layers
    if family in ("gemma2", "qwen2") and isinstance(kinds := config.get("layer_types"), list):
        windowed = min(kinds.count("sliding_attention"), model.layers)
    elif family == "gemma2":
        windowed = (model.layers + 1) // 2
    elif family == "qwen2":
        windowed = max(model.layers - config.number("max_window_layers", 28, low=0), 0)
    return model._replace(window=window, windowed_layers=windowed)


def _deepseek_v3(config: Config) -> Model:
    model = _skeleton(config, _USUAL, tied=False)
    h, heads, layers = model.hidden, model.heads, model.layers
    latent, plain, rotary, value = map(
        config.number, ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    )
    # null means no low-rank queries, and a missing key is refused.
    rank = config.number("q_lora_rank") if config.get("q_lora_rank", "missing") is not None else 0
    queries = heads * (plain + rotary)
    attention = (h * rank + rank + rank * queries if rank else h * queries) + heads * value * h
    attention += h * (latent + rotary) + latent + latent * heads * (plain + value)
    attention += (rank + latent + rotary + h) * config.flag("attention_bias", False)

    dense_layers, f = (
        min(config.number("first_k_dense_replace", low=0), layers),
        config.number("intermediate_size"),
    )
    small, shared = config.number("moe_intermediate_size"), config.number("n_shared_experts", low=0)
    sparse_layers = layers - dense_layers
    experts = _experts(config, "n_routed_experts", sparse_layers * 3 * h * small)
    feed_forward = dense_layers * 3 * h * f + sparse_layers * (
        shared * 3 * h * small + experts.total * h
    )
    mean_width = (dense_layers * f + sparse_layers * small * (experts.used + shared)) // layers
    return model._replace(
        body=layers * (attention + 2 * h) + feed_forward + experts.parameters + h,
        experts=experts,
        # The cache holds the latent and the rotary key, which every head reads and so no rank can
        # do without.
        kv_values=latent + rotary,
        kv_heads=1,
        attention_width=queries + heads * value,
        saved=Saved(
            whole=4 * h + 2 * (rank + latent) + 3 * h * experts.used * sparse_layers // layers,
            split=2 * queries + heads * (plain + 2 * value) + 4 * mean_width,
            wide=2 * h + rank + latent + h * sparse_layers // layers,
        ),
    )


def _classic(
    model: Model, f: int, bias: bool, norms: int, feed_forward_tensors: int, dropouts: int
) -> Model:
    """Layers with LayerNorm and an ungated feed-forward part.

    `body` leaves the norms to the caller.
    """
    h, attention = model.hidden, model.attention_width + model.kv_values
    layer = h * attention + 2 * h * f + (attention + f + h) * bias
    saved = Saved(
        whole=2 * h * norms,
        split=attention + feed_forward_tensors * f,
        masks=dropouts * h,
        wide_softmax=False,
    )
    return model._replace(body=model.layers * layer, saved=saved)


def _falcon(config: Config) -> Model:
    model, new = (
        _skeleton(config, _USUAL, tied=True),
        config.flag("new_decoder_architecture", False),
    )
    kv_heads = (
        config.number("num_kv_heads", model.heads)
        if new
        else 1
        if config.flag("multi_query", True)
        else model.heads
    )
    norms = (
        config.number("num_ln_in_parallel_attn", 2 if new else 1)
        if config.flag("parallel_attn", True)
        else 2
    )
    model = _with_attention(config, model, kv_heads, "num_kv_heads")
    f = config.number("ffn_hidden_size", 4 * model.hidden)
    model = _classic(
        model, f, config.flag("bias", False), norms, 2, (2 if config.get("hidden_dropout") else 0)
    )
    return model._replace(body=model.body + (model.layers * norms + 1) * 2 * model.hidden)


def _gpt2(config: Config) -> Model:
    model, positions = (
        _skeleton(config, ("n_layer", "n_embd", "n_head"), tied=True),
        config.number("n_positions"),
    )
    model, h = _with_attention(config, model, model.heads, "n_head"), model.hidden
    # gelu_new is written out in Python, and each of its steps keeps a tensor.
    tensors = 5 if config.get("activation_function", "gelu_new") == "gelu_new" else 2
    model = _classic(
        model,
        config.number("n_inner", 4 * h),
        True,
        2,
        tensors,
        (2 if config.get("resid_pdrop", 0.1) else 0),
    )
    body = model.body + (2 * model.layers + 1) * 2 * h
    return model._replace(
        body=body, embedding=model.embedding + positions * h, longest_context=positions
    )


def _opt(config: Config) -> Model:
    model = _skeleton(config, _USUAL, tied=True)
    model, h = _with_attention(config, model, model.heads, "num_attention_heads"), model.hidden
    # ReLU keeps its result alone, and that is the next layer's input too.
    tensors = 1 if config.get("activation_function", "relu") == "relu" else 2
    bias, dropouts = config.flag("enable_bias", True), (2 if config.get("dropout", 0.1) else 0)
    model = _classic(model, config.number("ffn_dim"), bias, 2, tensors, dropouts)
    final_norm = config.flag("do_layer_norm_before", True) and not config.flag(
        "_remove_final_layer_norm", False
    )
    norms = (
        (2 * model.layers + final_norm) * 2 * h * config.flag("layer_norm_elementwise_affine", True)
    )
    width = config.number("word_embed_proj_dim", h)
    table = model.vocabulary * width
    return model._replace(
        saved=model.saved._replace(wide_softmax=True),
        # Positions start at 2.
        embedding=table + (config.number("max_position_embeddings") + 2) * h,
        head=table if model.head else 0,
        body=model.body + norms + (2 * h * width if width != h else 0),
    )


_FAMILIES: dict[str, Callable[[Config], Model]] = {
    **dict.fromkeys(("llama", "mistral", "mixtral", "qwen2", "gemma2"), _llama_like),
    "falcon": _falcon,
    "gpt2": _gpt2,
    "opt": _opt,
    "deepseek_v3": _deepseek_v3,
}
