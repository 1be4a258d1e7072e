"""Memory and communication of one training step with Adam."""

import itertools
from collections.abc import Iterator
from typing import Literal, NamedTuple

from hpcdeploy.sizing.hardware import USABLE, Hardware
from hpcdeploy.sizing.layout import Memory, growing, ring, splits
from hpcdeploy.sizing.model import Model

Precision = Literal["mixed", "fp32", "bf16"]
Recompute = Literal["none", "attention", "full"]
# Bytes for a weight (and so for a gradient or an activation), and for its optimizer state.
_BYTES: dict[Precision, tuple[int, int]] = {"mixed": (2, 12), "fp32": (4, 8), "bf16": (2, 4)}


class Training(NamedTuple):
    context: int
    batch: int = 1
    precision: Precision = "mixed"
    zero: int = 0
    tensor: int = 1
    pipeline: int = 1
    recompute: Recompute = "attention"
    offload: bool = False

    def replicas(self, hardware: Hardware) -> int:
        return hardware.gpus // (self.tensor * self.pipeline)


class Needs(NamedTuple):
    memory: Memory
    # One layer's weights and gradients, which ZeRO stage 3 gathers while it works on it.
    gathered: int
    offloaded_per_host: int

    @property
    def total(self) -> int:
        return sum(self.memory) + self.gathered

    def fit(self, hardware: Hardware) -> bool:
        in_ram = (
            not hardware.host_memory or self.offloaded_per_host <= hardware.host_memory * USABLE
        )
        return self.total <= hardware.usable_memory and in_ram


def _parameters_per_rank(model: Model, run: Training) -> float:
    share, ends = model.stage(run.pipeline)
    return (model.body * share + ends) / run.tensor


def needs(model: Model, hardware: Hardware, run: Training) -> Needs:
    parameters, replicas = _parameters_per_rank(model, run), run.replicas(hardware)
    value, state = _BYTES[run.precision]

    def held(size: int, sharded_from: int) -> int:
        return round(parameters * size / (replicas if run.zero >= sharded_from else 1))

    optimizer = held(state, 1)
    memory = Memory(
        held(value, 3), held(value, 2), (0 if run.offload else optimizer), _activations(model, run)
    )
    gathered = (
        2 * value * model.body / model.layers / run.tensor if run.zero == 3 and replicas > 1 else 0
    )
    return Needs(
        memory,
        round(gathered),
        (optimizer if run.offload else 0) * min(hardware.gpus, hardware.per_host),
    )


def _activations(model: Model, run: Training) -> int:
    value, saved = _BYTES[run.precision][0], model.saved
    layer = value * (saved.whole + saved.split / run.tensor) + 4 * saved.wide + saved.masks
    if run.recompute == "none":
        # The softmax of the scores, and its 32-bit original where it has one.
        score = value + (4 if saved.wide_softmax and value < 4 else 0)
        layer += score * model.heads * run.context / run.tensor
    # The first stage has a micro-batch in flight for each stage, so it holds as many layers' worth
    # as the whole model.
    layers = model.stage(run.pipeline)[0] * model.layers * run.pipeline
    kept = layers * value * model.hidden + layer if run.recompute == "full" else layers * layer
    # The last norm, and the loss's log-probabilities at 32 bits.
    ends = (
        2 * value + (4 if saved.wide > 0 else 0)
    ) * model.hidden + 4 * model.vocabulary / run.tensor
    return round((kept + ends) * run.context * run.batch)


def step_seconds(model: Model, hardware: Hardware, run: Training) -> dict[str, float | None]:
    """Lower bounds, each as if it ran alone, for one micro-batch a stage.

    None where a speed is not known.
    """
    value, replicas = _BYTES[run.precision][0], run.replicas(hardware)
    weights, tokens = (
        _parameters_per_rank(model, run) * value,
        run.context * run.batch * run.pipeline,
    )
    passes, boundary = 4 if run.recompute == "full" else 3, tokens * model.hidden * value

    def over(sent: float, speed: float | None) -> float | None:
        return sent / speed if speed else None

    work = passes * tokens * model.flops_per_token(run.context // 2) / (run.tensor * run.pipeline)
    seconds = {"compute": over(work, hardware.gpu.flops)}
    if replicas > 1:
        # Gradients are reduced and weights gathered. Stage 3 gathers them once more, for the
        # backward pass.
        sent = (3 if run.zero == 3 else 2) * ring(replicas) * weights
        seconds["data_parallel"] = over(sent, hardware.link(replicas, run.tensor))
    if run.tensor > 1:
        # Two all-reduces a layer in each direction, and two more to recompute it.
        reductions = 2 * (passes - 1) * model.stage(run.pipeline)[0] * model.layers
        seconds["tensor_parallel"] = over(
            reductions * 2 * ring(run.tensor) * boundary, hardware.link(run.tensor)
        )
    if run.pipeline > 1:
        seconds["pipeline"] = over(
            2 * boundary / run.tensor, hardware.link(run.pipeline, run.tensor * replicas)
        )
    if run.offload:
        seconds["offload"] = over(2 * weights / (replicas if run.zero else 1), hardware.gpu.pcie)
    return seconds


def _layouts(model: Model, hardware: Hardware, run: Training) -> Iterator[Training]:
    """From the simplest to the most involved."""
    ordered = sorted(splits(model, hardware), key=lambda split: (split[1], split[0]))
    ways: tuple[Recompute, ...] = ("attention", "full")
    for (tensor, pipeline), recompute in itertools.product(ordered, ways):
        # A pipeline accumulates gradients over micro-batches, which sharding them would make very
        # dear.
        for zero in (
            (0,) if hardware.gpus == tensor * pipeline else (0, 1) if pipeline > 1 else range(4)
        ):
            yield run._replace(zero=zero, tensor=tensor, pipeline=pipeline, recompute=recompute)


def simplest_layout(model: Model, hardware: Hardware, run: Training) -> Training | None:
    return next(
        (
            one
            for one in _layouts(model, hardware, run)
            if needs(model, hardware, one).fit(hardware)
        ),
        None,
    )


def smallest(model: Model, hardware: Hardware, run: Training) -> tuple[Hardware, Training] | None:
    """The fewest GPUs on which some layout fits, with the precision, batch, context and offload as
    given.
    """
    value, state = _BYTES[run.precision]
    for grown in growing(hardware, model.parameters * (2 * value + (0 if run.offload else state))):
        if layout := simplest_layout(model, grown, run):
            return grown, layout
    return None
