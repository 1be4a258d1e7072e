"""Memory and the roofline of generating tokens."""

from functools import cache
from typing import Literal, NamedTuple

from hpcdeploy.sizing.hardware import Hardware
from hpcdeploy.sizing.layout import (
    FORMATS,
    Memory,
    Storage,
    by_stage,
    growing,
    outside_layers,
    ring,
    splits,
    tensor_obstacle,
)
from hpcdeploy.sizing.model import Model

LARGEST_BATCH = 256
# Bytes a value. A 4-bit cache has a 16-bit scale for every 32.
KV_BYTES = {32: 4, 16: 2, 8: 1, 4: 0.5 + 2 / 32}


class Serving(NamedTuple):
    context: int
    batch: int = 1
    weight_bits: int = 16
    kv_bits: int = 16
    tensor: int = 1
    pipeline: int = 1
    # The GPUs that whole experts are dealt to. With 1, each expert is cut like any matrix.
    expert: int = 1
    # Whether the weights are as the checkpoint has them. `weight_bits` then only names most of them.
    as_stored: bool = False

    @property
    def value_bytes(self) -> int:
        """Of activations, and of what quantisers leave alone."""
        return max(self.weight_bits // 8, 2)

    @property
    def storage(self) -> Storage:
        return Storage(
            self.value_bytes,
            FORMATS[self.weight_bits] if not self.as_stored else None,
            self.as_stored,
        )

    def with_bits(self, weight_bits: int) -> "Serving":
        return self._replace(weight_bits=weight_bits, as_stored=False)

    def replicas(self, hardware: Hardware) -> int:
        return hardware.gpus // (self.tensor * self.pipeline)


class Point(NamedTuple):
    """One batch size on one replica.

    The time is a lower bound, and the rate an upper bound over all replicas.
    """

    batch: int
    fits: bool
    seconds_per_token: float
    tokens_per_second: float
    limit: Literal["memory", "compute", "network"]
    cost_per_million_tokens: float | None


def kv_bytes_per_token(model: Model, bits: int) -> int:
    return round(sum(own.values for own in model.caches) * KV_BYTES[bits])


@cache
def _caches(model: Model, context: int, bits: int, tensor: int, pipeline: int) -> list[float]:
    """For one sequence, on a rank of each stage."""
    sizes = [
        layer.state / tensor
        + (
            layer.cache.values
            * layer.cache.tokens(context)
            * KV_BYTES[bits]
            * layer.share_of_keys(tensor)
            if layer.cache
            else 0
        )
        for layer in model.layers
    ]
    return [sum(sizes[stage]) for stage in model.stages(pipeline)]


@cache
def _widest_layer(model: Model, tensor: int) -> float:
    return max(layer.saved.whole + layer.saved.split / tensor for layer in model.layers)


def memory(model: Model, run: Serving) -> Memory:
    weights = by_stage(model, run.storage, run.tensor, run.pipeline, run.expert)
    caches = _caches(model, run.context, run.kv_bits, run.tensor, run.pipeline)
    stages = ((held.total, own * run.batch) for held, own in zip(weights, caches, strict=True))
    held, cached = max(stages, key=sum)
    # One prompt is read at a time, a layer at a time, in chunks of at most 8192 tokens. Each
    # sequence has its logits.
    layer = _widest_layer(model, run.tensor) * run.value_bytes
    working = min(run.context, 8192) * layer + run.batch * model.vocabulary * 4
    return Memory(round(held), activations=round(working), kv_cache=round(cached))


def fits(model: Model, hardware: Hardware, run: Serving) -> bool:
    return sum(memory(model, run)) <= hardware.usable_memory


def bytes_read(model: Model, run: Serving, batch: float) -> float:
    """By one tensor-parallel rank, over all stages, for one token of each sequence."""
    (held,) = by_stage(model, run.storage, run.tensor, 1, run.expert)
    # Of the tables, only the output matrix is read whole.
    unread = tuple(weight for weight in model.first if weight != model.output_matrix)
    dense = held.dense - outside_layers(model, unread, run.storage, run.tensor)
    # Copies that share their experts send their tokens to the same ones.
    tokens = batch * max(run.expert // run.tensor, 1)
    (cached,) = _caches(model, run.context, run.kv_bits, run.tensor, 1)
    return dense + held.routed * model.share_of_experts(tokens) + batch * cached


def point(model: Model, hardware: Hardware, run: Serving) -> Point:
    # At best the stages all work at once, each on its part of the batch.
    batch = max(run.batch / run.pipeline, 1)
    sent = 2 * len(model.layers) * 2 * ring(run.tensor) * batch * model.hidden * run.value_bytes
    flops, link = hardware.gpu.flops, hardware.link(run.tensor)
    times: dict[Literal["memory", "compute", "network"], float] = {
        "memory": bytes_read(model, run, batch) / hardware.bandwidth,
        "compute": batch * model.flops_per_token(run.context) / run.tensor / flops if flops else 0,
        "network": sent / link if link else 0,
    }
    if run.expert > run.tensor and model.experts and (across := hardware.link(run.expert)):
        # Each token goes to its experts and comes back.
        routed = 2 * sum(bool(layer.experts) for layer in model.layers) * model.experts.used
        times["network"] += (
            routed * ring(run.expert) * batch * model.hidden * run.value_bytes / run.tensor / across
        )
    limit = max(times, key=times.__getitem__)
    rate = run.batch * run.replicas(hardware) / times[limit]
    cost = hardware.cost_per_million_tokens(rate)
    return Point(run.batch, fits(model, hardware, run), times[limit], rate, limit, cost)


def curve(model: Model, hardware: Hardware, run: Serving) -> list[Point]:
    return [
        point(model, hardware, run._replace(batch=batch)) for batch in range(1, LARGEST_BATCH + 1)
    ]


def best(points: list[Point], latency: float | None) -> Point | None:
    """The highest rate that fits and keeps the latency.

    Of equal rates, the one with the smallest batch.
    """
    allowed = [p for p in points if p.fits and (latency is None or p.seconds_per_token <= latency)]
    top = max((p.tokens_per_second for p in allowed), default=0)
    return next((p for p in allowed if p.tokens_per_second >= top * (1 - 1e-9)), None)


def spread(model: Model, hardware: Hardware, run: Serving) -> Serving:
    """One copy of the model over as many of the GPUs as it can be split across, by tensor
    parallelism first.
    """
    layouts = []
    for tensor, pipeline in splits(model, hardware):
        if not tensor_obstacle(model, tensor, False, run.as_stored):
            layouts.append(run._replace(tensor=tensor, pipeline=pipeline, expert=1))
        elif (
            model.experts
            and not model.experts.total % tensor
            and not tensor_obstacle(model, tensor, True, True)
        ):
            layouts.append(run._replace(tensor=tensor, pipeline=pipeline, expert=tensor))
    return max(layouts, key=lambda one: (one.tensor * one.pipeline, one.tensor))


def smallest(model: Model, hardware: Hardware, run: Serving) -> tuple[Hardware, Serving] | None:
    (whole,) = by_stage(model, run.storage, 1, 1, 1)
    for grown in growing(hardware, whole.total):
        if fits(model, grown, layout := spread(model, grown, run)):
            return grown, layout
    return None
