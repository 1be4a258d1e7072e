"""Memory and communication of one training step with Adam."""

import itertools
from collections.abc import Iterator
from functools import cache
from typing import Literal, NamedTuple

from hpcdeploy.sizing.hardware import USABLE, Hardware
from hpcdeploy.sizing.layout import QLORA, Held, Memory, Storage, by_stage, growing, ring, splits
from hpcdeploy.sizing.model import Model, Saved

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
    expert: int = 1
    # The rank of LoRA's adapters, or 0 to train every weight.
    lora: int = 0
    # Whether the frozen weights are held at 4 bits.
    qlora: bool = False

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


def _fullest(model: Model, storage: Storage, run: Training) -> Held:
    stages = by_stage(model, storage, run.tensor, run.pipeline, run.expert)
    return max(stages, key=lambda held: held.total)


@cache
def adapter_parameters(model: Model, rank: int) -> int:
    """On every matrix of the layers but the routed experts, as PEFT's `all-linear` has it."""
    if model.counted_from == "size":
        # Seven matrices of a Llama's proportions.
        return rank * 20 * model.hidden * len(model.layers)
    weights = (weight for layer in model.layers for weight in layer.weights)
    return sum(rank * (w.outputs + w.inputs) for w in weights if w.linear and not w.experts)


def _trained(model: Model, run: Training) -> Held:
    """The parameters that have gradients, on one rank."""
    if run.lora:
        return Held(adapter_parameters(model, run.lora) / (run.tensor * run.pipeline))
    return _fullest(model, Storage(1), run)


def _frozen(model: Model, run: Training) -> Held:
    if not run.lora:
        return Held()
    value = _BYTES[run.precision][0]
    return _fullest(model, QLORA if run.qlora else Storage(value, None, value == 2), run)


def needs(model: Model, hardware: Hardware, run: Training) -> Needs:
    replicas = run.replicas(hardware)
    # PEFT keeps adapters at 32 bits, so they need no master copy.
    value, state = _BYTES["fp32" if run.lora else run.precision]
    trained, frozen = _trained(model, run), _frozen(model, run)

    def held(whole: Held, size: int, sharded_from: int) -> int:
        if run.zero < sharded_from:
            return round(whole.total * size)
        with_these_experts = replicas / max(run.expert / run.tensor, 1)
        return round((whole.dense / replicas + whole.routed / with_these_experts) * size)

    optimizer = held(trained, state, 1)
    weights = held(trained, value, 3) + held(frozen, 1, 3)
    memory = Memory(
        weights, held(trained, value, 2), 0 if run.offload else optimizer, _activations(model, run)
    )
    gathered = 0.0
    if run.zero == 3 and replicas > 1:
        gathered = (2 * value * trained.total + frozen.total) * run.pipeline / len(model.layers)
    offloaded = optimizer * min(hardware.gpus, hardware.per_host) if run.offload else 0
    return Needs(memory, round(gathered), offloaded)


@cache
def _mean_layer(model: Model) -> Saved:
    columns = zip(*(layer.saved for layer in model.layers), strict=True)
    return Saved(*(sum(column) / len(column) for column in columns))


def _deepest_stage(model: Model, run: Training) -> int:
    return -(-len(model.layers) // run.pipeline)


def _activations(model: Model, run: Training) -> int:
    value, saved = _BYTES[run.precision][0], _mean_layer(model)
    layer = value * (saved.whole + saved.split / run.tensor) + 4 * saved.wide + saved.masks
    if run.recompute == "none":
        # The softmax of the scores, and its 32-bit original where it has one.
        scores = value * saved.scores + (4 * saved.wide_scores if value < 4 else 0)
        layer += scores * run.context / run.tensor
    # The first stage has a micro-batch in flight for each stage, so it holds as many layers' worth
    # as the whole model.
    layers = _deepest_stage(model, run) * run.pipeline
    kept = layers * value * model.hidden + layer if run.recompute == "full" else layers * layer
    # The last norm, and the loss's log-probabilities at 32 bits.
    norm = 2 * value + (4 if saved.wide else 0)
    ends = norm * model.hidden + 4 * model.vocabulary / run.tensor
    return round((kept + ends) * run.context * run.batch)


def step_seconds(model: Model, hardware: Hardware, run: Training) -> dict[str, float | None]:
    """Lower bounds, each as if it ran alone, for one micro-batch a stage.

    None where a speed is not known.
    """
    value, replicas = _BYTES[run.precision][0], run.replicas(hardware)
    weights, tokens = (
        _trained(model, run).total * (4 if run.lora else value),
        run.context * run.batch * run.pipeline,
    )
    passes, boundary = 4 if run.recompute == "full" else 3, tokens * model.hidden * value

    def over(sent: float, speed: float | None) -> float | None:
        return sent / speed if speed else None

    # Frozen weights need no gradients, which saves one pass.
    work = (
        (passes - bool(run.lora))
        * tokens
        * model.flops_per_token(run.context // 2)
        / (run.tensor * run.pipeline)
    )
    seconds = {"compute": over(work, hardware.gpu.flops)}
    if replicas > 1:
        # Gradients are reduced and weights gathered. Stage 3 gathers them once more, for the
        # backward pass.
        sent = (3 if run.zero == 3 else 2) * ring(replicas) * weights
        sent += 2 * ring(replicas) * _frozen(model, run).total if run.zero == 3 else 0
        seconds["data_parallel"] = over(sent, hardware.link(replicas, run.tensor))
    if run.tensor > 1:
        # Two all-reduces a layer in each direction, and two more to recompute it.
        reductions = 2 * (passes - 1) * _deepest_stage(model, run)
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
            yield run._replace(
                zero=zero, tensor=tensor, pipeline=pipeline, recompute=recompute, expert=1
            )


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
    least = model.parameters * (0.5 if run.lora else 2 * value + (0 if run.offload else state))
    for grown in growing(hardware, least):
        if layout := simplest_layout(model, grown, run):
            return grown, layout
    return None
