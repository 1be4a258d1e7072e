"""A decoder-only transformer, as far as its memory and speed depend on it."""

from typing import NamedTuple


class Saved(NamedTuple):
    """What one layer keeps for the backward pass, for each token, counted in values."""

    # In the working precision: those that every tensor-parallel rank holds, and those that are
    # split among them.
    whole: int
    split: int
    # Whole too, but always 32 bits, or always one byte.
    wide: int = 0
    masks: int = 0
    # Whether attention, when it is written out, takes its softmax at 32 bits.
    wide_softmax: bool = True


class Experts(NamedTuple):
    total: int
    used: int
    # Of all routed experts in all layers.
    parameters: int


class Model(NamedTuple):
    family: str
    layers: int
    hidden: int
    heads: int
    vocabulary: int
    # Parameters: of the input tables, of an output matrix that is not tied to them, and of all the
    # rest.
    embedding: int
    head: int
    body: int
    # Values that one layer caches for one token, and the number of pieces that they can be split
    # into.
    kv_values: int
    kv_heads: int
    # Width of queries plus width of values, over all heads: attention's work for each cached token.
    attention_width: int
    saved: Saved
    longest_context: int | None = None
    experts: Experts | None = None
    # Layers that look back over `window` tokens only.
    window: int = 0
    windowed_layers: int = 0
    estimated: bool = False

    @property
    def parameters(self) -> int:
        return self.embedding + self.head + self.body

    @property
    def output_matrix(self) -> int:
        return self.head or min(self.vocabulary * self.hidden, self.embedding)

    def body_used_by(self, tokens: float) -> float:
        """The parameters that so many tokens touch between them, if experts are chosen evenly."""
        if not self.experts:
            return self.body
        untouched: float = (1 - self.experts.used / self.experts.total) ** tokens
        return self.body - self.experts.parameters * untouched

    def cached_tokens(self, context: int) -> int:
        """Summed over the layers."""
        return (self.layers - self.windowed_layers) * context + self.windowed_layers * min(
            context, self.window
        )

    def flops_per_token(self, context: int) -> float:
        """Of the forward pass, for a token that attends to `context` others."""
        return 2 * (
            self.body_used_by(1)
            + self.output_matrix
            + self.attention_width * self.cached_tokens(context)
        )

    def stage(self, stages: int) -> tuple[float, int]:
        """The fullest pipeline stage: its share of the layers, and its parameters outside them."""
        ends = self.embedding + self.head if stages == 1 else max(self.embedding, self.head)
        return -(-self.layers // stages) / self.layers, ends


def from_size(parameters: int) -> Model:
    """A guess at a shape like Llama's: 12 x hidden^2 parameters a layer, 110 times as wide as deep,
    8 KV heads.
    """
    width = (parameters * 110 / 12) ** (1 / 3)
    head_size = 128 if width >= 2048 else 64
    heads = max(round(width / head_size / 8), 1) * 8
    hidden = heads * head_size
    layers = max(round(parameters / (12 * hidden**2)), 1)
    kv_values = 2 * 8 * head_size
    return Model(
        family="unknown",
        layers=layers,
        hidden=hidden,
        heads=heads,
        vocabulary=32000,
        embedding=0,
        head=0,
        body=parameters,
        kv_values=kv_values,
        kv_heads=8,
        attention_width=2 * hidden,
        saved=Saved(whole=4 * hidden, split=2 * hidden + kv_values + 13 * hidden, wide=2 * hidden),
        estimated=True,
    )
