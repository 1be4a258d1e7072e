"""Memory and the roofline of generating tokens."""

from typing import Literal, NamedTuple

from hpcdeploy.sizing.hardware import Hardware
from hpcdeploy.sizing.layout import Memory, growing, ring, splits
from hpcdeploy.sizing.model import Model

LARGEST_BATCH = 256
# Bytes a value. 4-bit weights have a 16-bit scale for every 128, and a 4-bit cache one for every
# 32.
WEIGHT_BYTES = {32: 4, 16: 2, 8: 1, 4: 0.5 + 2 / 128}
KV_BYTES = {32: 4, 16: 2, 8: 1, 4: 0.5 + 2 / 32}


class Serving(NamedTuple):
    context: int
    batch: int = 1
    weight_bits: int = 16
    kv_bits: int = 16
    tensor: int = 1
    pipeline: int = 1

    @property
    def value_bytes(self) -> int:
        """Of activations, and of the embeddings, which quantisers leave alone."""
        return max(self.weight_bits // 8, 2)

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
    return round(model.layers * model.kv_values * KV_BYTES[bits])


def _cache_per_rank(model: Model, run: Serving) -> float:
    """For one sequence, over all stages.

    A rank holds whole KV heads, so beyond their number they are copied.
    """
    share = -(-model.kv_heads // run.tensor) / model.kv_heads
    return model.cached_tokens(run.context) * model.kv_values * KV_BYTES[run.kv_bits] * share


def memory(model: Model, run: Serving) -> Memory:
    share, ends = model.stage(run.pipeline)
    weights = (
        model.body * share * WEIGHT_BYTES[run.weight_bits] + ends * run.value_bytes
    ) / run.tensor
    # One prompt is read at a time, a layer at a time, in chunks of at most 8192 tokens. Each
    # sequence has its logits.
    layer = (model.saved.whole + model.saved.split / run.tensor) * run.value_bytes
    working = min(run.context, 8192) * layer + run.batch * model.vocabulary * 4
    cache = _cache_per_rank(model, run) * share * run.batch
    return Memory(round(weights), activations=round(working), kv_cache=round(cache))


def fits(model: Model, hardware: Hardware, run: Serving) -> bool:
    return sum(memory(model, run)) <= hardware.usable_memory


def bytes_read(model: Model, run: Serving, batch: float) -> float:
    """By one tensor-parallel rank, over all stages, for one token of each sequence."""
    weights = (
        model.body_used_by(batch) * WEIGHT_BYTES[run.weight_bits]
        + model.output_matrix * run.value_bytes
    )
    return weights / run.tensor + batch * _cache_per_rank(model, run)


def point(model: Model, hardware: Hardware, run: Serving) -> Point:
    # At best the stages all work at once, each on its part of the batch.
    batch = max(run.batch / run.pipeline, 1)
    sent = 2 * model.layers * 2 * ring(run.tensor) * batch * model.hidden * run.value_bytes
    flops, link = hardware.gpu.flops, hardware.link(run.tensor)
    times: dict[Literal["memory", "compute", "network"], float] = {
        "memory": bytes_read(model, run, batch) / hardware.bandwidth,
        "compute": batch * model.flops_per_token(run.context) / run.tensor / flops if flops else 0,
        "network": sent / link if link else 0,
    }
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
    tensor, pipeline = max(
        splits(model, hardware), key=lambda split: (split[0] * split[1], split[0])
    )
    return run._replace(tensor=tensor, pipeline=pipeline)


def smallest(model: Model, hardware: Hardware, run: Serving) -> tuple[Hardware, Serving] | None:
    for grown in growing(hardware, model.body * WEIGHT_BYTES[run.weight_bits]):
        if fits(model, grown, layout := spread(model, grown, run)):
            return grown, layout
    return None
