"""A language model as a list of layers, as far as its memory and speed depend on them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

from hpcdeploy.sizing.quantisation import Quantisation

# How tensor parallelism cuts a matrix. Keys and values are cut between their heads only.
Split = Literal["outputs", "inputs", "kv_heads"]
CountedFrom = Literal["config", "safetensors", "transformers", "size"]


class Weight(NamedTuple):
    """One tensor, or the same tensor of every routed expert."""

    # Its module's name within the layer. Checkpoints name what they leave unquantised.
    name: str
    outputs: int
    inputs: int = 1
    # False for what quantisers and adapters leave alone: norms, biases, routers and tables.
    linear: bool = False
    split: Split | None = None
    experts: int = 0
    # Its bytes, where they were read from the checkpoint itself.
    stored: int | None = None

    @property
    def parameters(self) -> int:
        return self.outputs * self.inputs * (self.experts or 1)


class Saved(NamedTuple):
    """What is kept for the backward pass, for each token, counted in values."""

    # In the working precision: those that every tensor-parallel rank holds, and those that are
    # split among them.
    whole: float = 0
    split: float = 0
    # Whole too, but always 32 bits, or always one byte.
    wide: float = 0
    masks: float = 0
    # Heads that have a score for each earlier token, and those whose softmax is at 32 bits.
    scores: float = 0
    wide_scores: float = 0


class Cache(NamedTuple):
    """What one layer remembers of a sequence."""

    # Values for each token, and the number of pieces that they can be split into.
    values: int
    kv_heads: int
    # Width of queries plus width of values, over all heads: the work for each cached token.
    work: int
    # Windowed and chunked attention look back over this many tokens at most.
    window: int = 0

    def tokens(self, context: int) -> int:
        return min(context, self.window or context)


class Experts(NamedTuple):
    total: int
    used: int


class Block(NamedTuple):
    """A layer, or a part of one: attention, a feed-forward network or a norm."""

    weights: tuple[Weight, ...] = ()
    saved: Saved = Saved()
    cache: Cache | None = None
    # Bytes for each sequence, whatever its length: linear attention and state-space layers.
    state: int = 0
    # Numbers of heads, each of which the tensor-parallel ranks must divide.
    heads: tuple[int, ...] = ()
    experts: Experts | None = None

    @property
    def parameters(self) -> int:
        return count(self.weights)

    def share_of_keys(self, tensor: int) -> float:
        """Of one rank. It holds whole KV heads, so beyond their number they are copied."""
        kv_heads = self.cache.kv_heads if self.cache else tensor
        return -(-kv_heads // tensor) / kv_heads


def count(weights: Iterable[Weight]) -> int:
    return sum(weight.parameters for weight in weights)


def join(*parts: Block) -> Block:
    return Block(
        weights=tuple(weight for part in parts for weight in part.weights),
        saved=Saved(*map(sum, zip(*(part.saved for part in parts), strict=True))),
        cache=next((part.cache for part in parts if part.cache), None),
        state=sum(part.state for part in parts),
        heads=tuple(heads for part in parts for heads in part.heads),
        experts=next((part.experts for part in parts if part.experts), None),
    )


@dataclass(frozen=True, eq=False)
class Model:
    family: str
    hidden: int
    vocabulary: int
    layers: tuple[Block, ...]
    # Before the first layer: tables and a vision tower. After the last: a norm, and an output
    # matrix unless that is tied to the table.
    first: tuple[Weight, ...] = ()
    last: tuple[Weight, ...] = ()
    longest_context: int | None = None
    quantisation: Quantisation | None = None
    counted_from: CountedFrom = "config"

    def named_weights(self) -> Iterator[tuple[str, Weight]]:
        for weight in (*self.first, *self.last):
            yield weight.name, weight
        for index, layer in enumerate(self.layers):
            for weight in layer.weights:
                yield f"layers.{index}.{weight.name}", weight

    @cached_property
    def parameters(self) -> int:
        return count(weight for _, weight in self.named_weights())

    @cached_property
    def experts(self) -> Experts | None:
        return next((layer.experts for layer in self.layers if layer.experts), None)

    def share_of_experts(self, tokens: float) -> float:
        """That so many tokens touch between them, if experts are chosen evenly."""
        if not self.experts:
            return 1
        return 1 - float((1 - self.experts.used / self.experts.total) ** tokens)

    @cached_property
    def _idle_parameters(self) -> int:
        routed = count(weight for _, weight in self.named_weights() if weight.experts)
        return round(routed * (1 - self.share_of_experts(1)))

    @property
    def active_parameters(self) -> int:
        return self.parameters - self._idle_parameters

    @cached_property
    def output_matrix(self) -> Weight:
        found = (w for w in (*self.last, *self.first) if w.name in ("lm_head", "embed_tokens"))
        return next(found, Weight("lm_head", 0))

    @cached_property
    def caches(self) -> list[Cache]:
        return [layer.cache for layer in self.layers if layer.cache]

    def flops_per_token(self, context: int) -> float:
        """Of the forward pass, for a token that attends to `context` others."""
        body = self.active_parameters - count((*self.first, *self.last))
        attention = sum(cache.work * cache.tokens(context) for cache in self.caches)
        return 2 * (body + self.output_matrix.parameters + attention)

    @cached_property
    def stored_bits(self) -> int:
        """Of most of the checkpoint's weights."""
        if not self.quantisation:
            return 16
        by_bits = {16: 0}
        for name, weight in self.named_weights():
            if weight.linear and (stored := self.quantisation.format_of(name)):
                by_bits[stored.bits] = by_bits.get(stored.bits, 0) + weight.parameters
        return max(by_bits, key=by_bits.__getitem__)

    def stages(self, count: int) -> list[slice]:
        """The layers of each pipeline stage, as vLLM deals them: the last stage gets no spare."""
        each, spare = divmod(len(self.layers), count)
        sizes = [each + (count - 1 - spare <= index < count - 1) for index in range(count)]
        return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


def from_size(parameters: int, active: int | None = None) -> Model:
    """A guess at a shape like Llama's: 12 x hidden^2 parameters a layer, 110 times as wide as
    deep, and 8 KV heads. With experts, the shape is that of a dense model of the active size.
    """
    dense = active or parameters
    width = (dense * 110 / 12) ** (1 / 3)
    head_size = 128 if width >= 2048 else 64
    heads = max(round(width / head_size / 8), 1) * 8
    hidden = heads * head_size
    depth = max(round(dense / (12 * hidden**2)), 1)
    cache = Cache(2 * 8 * head_size, 8, 2 * hidden)
    saved = Saved(4 * hidden, cache.values + 15 * hidden, 2 * hidden, 0, heads, heads)
    layer = Block(saved=saved, cache=cache, heads=(heads,))
    routed: tuple[Weight, ...] = ()
    if dense < parameters:
        # About half of what a token uses is in its experts.
        used = max(round(128 * dense / 2 / (parameters - dense / 2)), 1)
        used = min(used, 128 * dense // parameters or 1, 127)
        each = min((parameters - dense) // (128 - used), parameters // 128) // depth
        routed = (Weight("experts", 1, each, True, "outputs", experts=128),)
        layer = layer._replace(experts=Experts(128, used))
    each, spare = divmod(parameters - count(routed) * depth, depth)
    layers = (
        layer._replace(weights=(Weight("all", 1, each + (index < spare), True, "outputs"), *routed))
        for index in range(depth)
    )
    return Model("unknown", hidden, 32000, tuple(layers), counted_from="size")
