"""What the families share, and the table that they enter themselves in."""

from collections.abc import Callable, Iterable

from hpcdeploy.sizing import blocks
from hpcdeploy.sizing.blocks import feed_forward, rms_norms
from hpcdeploy.sizing.config import Config
from hpcdeploy.sizing.model import Block, Model, Weight

Family = Callable[[Config], Model]
FAMILIES: dict[str, Family] = {}
MOST_LAYERS = 4096
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"


def family(*model_types: str) -> Callable[[Family], Family]:
    def register(read: Family) -> Family:
        FAMILIES.update(dict.fromkeys(model_types, read))
        return read

    return register


def decoder(
    config: Config,
    layers: Iterable[Block],
    tied: bool = False,
    final_norm: Block | None = None,
    head_bias: bool = False,
) -> Model:
    """The layers between a table of embeddings and an output matrix."""
    hidden, vocabulary = config.numbers("hidden_size", "vocab_size")
    last = (final_norm or rms_norms(hidden, 1)).weights
    if not config.flag("tie_word_embeddings", tied):
        last += blocks.linear("lm_head", vocabulary, hidden, "outputs")
    if head_bias:
        last += (Weight("lm_head.bias", vocabulary),)
    return Model(
        config.get("model_type"),
        hidden,
        vocabulary,
        tuple(layers),
        (Weight("embed_tokens", vocabulary, hidden, split="outputs"),),
        last,
        config.number("max_position_embeddings", 0) or None,
    )


def depth(config: Config) -> range:
    return range(config.number("num_hidden_layers", high=MOST_LAYERS))


def layer_kinds(
    config: Config,
    usual: str,
    other: str,
    is_other: Callable[[int], bool],
    key: str = "layer_types",
) -> list[bool]:
    """For each layer, whether it is of the `other` kind: as the file lists, or else by the rule."""
    if (listed := config.listed(key, (usual, other), len(depth(config)))) is None:
        return [is_other(index) for index in depth(config)]
    return [kind == other for kind in listed]


def windows_of(config: Config, slides: Callable[[int], bool]) -> list[int]:
    window = config.number("sliding_window", 0, low=0)
    return [window if sliding else 0 for sliding in layer_kinds(config, FULL, SLIDING, slides)]


def dense_network(config: Config, bias: bool = False) -> Block:
    hidden, width = config.numbers("hidden_size", "intermediate_size")
    return feed_forward(hidden, width, bias=bias)


def multi_head(config: Config) -> Config:
    """Where the number of KV heads may be left out. Elsewhere that is likelier a mistake."""
    return config.with_defaults(num_key_value_heads=config.number("num_attention_heads"))
