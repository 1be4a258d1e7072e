"""What training and inference share: memory by purpose, and the ways to split a model."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from hpcdeploy.base.problems import BadInput, Problem
from hpcdeploy.sizing.hardware import Hardware
from hpcdeploy.sizing.model import Block, Model, Weight
from hpcdeploy.sizing.quantisation import NF4, Format

MOST_GPUS = 65536
# What `--weight-bits` stands for. 4 bits have a 16-bit scale for every 128.
FORMATS = {32: Format(32), 16: Format(16), 8: Format(8), 4: Format(4, 128, 2)}


class Memory(NamedTuple):
    """Bytes on the fullest GPU."""

    weights: int
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0
    kv_cache: int = 0


class Held(NamedTuple):
    """What one rank holds of some layers."""

    dense: float = 0
    routed: float = 0

    @property
    def total(self) -> float:
        return self.dense + self.routed


class Storage(NamedTuple):
    """How weights are held. `Storage(1)` counts parameters."""

    # Of each value that is not quantised.
    value_bytes: int
    # Of the matrices in layers.
    matrices: Format | None = None
    as_stored: bool = False

    def size(self, model: Model, name: str, weight: Weight) -> float:
        stored = self.matrices if name.startswith("layers.") else None
        if self.as_stored:
            if weight.stored is not None:
                return weight.stored
            stored = model.quantisation.format_of(name) if model.quantisation else None
        if weight.linear and stored:
            return stored.size(weight.outputs, weight.inputs) * (weight.experts or 1)
        return weight.parameters * self.value_bytes


QLORA = Storage(2, NF4)


def _share(weight: Weight, layer: Block, tensor: int, expert: int) -> float:
    if weight.experts and expert > 1:
        return 1 / expert
    if weight.split == "kv_heads":
        return layer.share_of_keys(tensor)
    return 1 / tensor if weight.split else 1


@cache
def _by_layer(model: Model, storage: Storage, tensor: int, expert: int) -> list[Held]:
    found = []
    for index, layer in enumerate(model.layers):
        dense = routed = 0.0
        for weight in layer.weights:
            size = storage.size(model, f"layers.{index}.{weight.name}", weight)
            size *= _share(weight, layer, tensor, expert)
            if weight.experts:
                routed += size
            else:
                dense += size
        found.append(Held(dense, routed))
    return found


def outside_layers(
    model: Model, weights: tuple[Weight, ...], storage: Storage, tensor: int
) -> float:
    return sum(storage.size(model, w.name, w) * _share(w, Block(), tensor, 1) for w in weights)


@cache
def by_stage(model: Model, storage: Storage, tensor: int, pipeline: int, expert: int) -> list[Held]:
    """What a rank of each pipeline stage holds."""
    layers = _by_layer(model, storage, tensor, expert)
    stages = [Held(*map(sum, zip(*layers[own], strict=True))) for own in model.stages(pipeline)]
    last = model.last
    if pipeline > 1 and model.output_matrix not in last:
        # A tied table is needed at both ends.
        last += (model.output_matrix,)
    for index, weights in ((0, model.first), (-1, last)):
        more = outside_layers(model, weights, storage, tensor)
        stages[index] = stages[index]._replace(dense=stages[index].dense + more)
    return stages


@cache
def tensor_obstacle(
    model: Model, tensor: int, experts_whole: bool = True, as_stored: bool = False
) -> str | None:
    """Why engines refuse so many tensor-parallel ranks, if they do."""
    for layer in model.layers:
        for heads in layer.heads:
            if heads % tensor:
                return f"do not divide {heads} heads"
        if layer.cache and (kv_heads := layer.cache.kv_heads) % tensor and tensor % kv_heads:
            return f"neither divide {kv_heads} KV heads nor are a multiple of them"
    if not (as_stored and model.quantisation and tensor > 1):
        return None
    for name, weight in model.named_weights():
        stored = model.quantisation.format_of(name)
        is_cut = weight.split == "inputs" and not (weight.experts and experts_whole)
        # Engines pad the small groups of FP4.
        if is_cut and stored and stored.group >= 64 and weight.inputs % (tensor * stored.group):
            return f"cut the quantised groups of {weight.name}"
    return None


def check_split(
    model: Model, gpus: int, tensor: int, pipeline: int, expert: int, as_stored: bool = False
) -> None:
    def refusal(message: str, remedy: str) -> BadInput:
        return BadInput(Problem("usage", message, remedy))

    if obstacle := tensor_obstacle(model, tensor, expert > 1, as_stored):
        remedy = (
            "Change --tp."
            if tensor_obstacle(model, tensor, True, as_stored)
            else f"Add --ep {tensor}."
        )
        raise refusal(f"{tensor} tensor-parallel ranks {obstacle}.", remedy)
    if pipeline > len(model.layers):
        message = f"{pipeline} pipeline stages are more than the {len(model.layers)} layers."
        raise refusal(message, "Lower --pp.")
    if expert > 1 and (not model.experts or model.experts.total % expert):
        total = model.experts.total if model.experts else "no"
        raise refusal(
            f"{total} experts cannot be dealt to {expert} GPUs.".capitalize(), "Change --ep."
        )
    if expert > 1 and expert % tensor:
        raise refusal(f"--ep {expert} is no multiple of --tp {tensor}.", "Change one of them.")
    if gpus % (max(tensor, expert) * pipeline):
        message = f"Groups of {max(tensor, expert)} x {pipeline} GPUs do not divide {gpus}."
        raise refusal(message, "Change --gpus, --tp, --ep or --pp.")


def splits(model: Model, hardware: Hardware) -> Iterator[tuple[int, int]]:
    """Each (tensor, pipeline) that divides the GPUs.

    Tensor parallelism talks most, and stays within a host.
    """
    count = hardware.gpus
    for tensor in range(1, min(hardware.per_host, count) + 1):
        spans_hosts = count > hardware.per_host and hardware.per_host % tensor
        if count % tensor or spans_hosts or tensor_obstacle(model, tensor):
            continue
        for pipeline in range(1, min(len(model.layers), count // tensor) + 1):
            if not count // tensor % pipeline:
                yield tensor, pipeline


def growing(hardware: Hardware, needed: float) -> Iterator[Hardware]:
    """More and more GPUs, from the fewest that hold `needed` bytes: one by one in a host, then by
    whole hosts.
    """
    count = 1
    while count <= MOST_GPUS:
        if count * hardware.usable_memory >= needed:
            yield hardware._replace(gpus=count)
        hosts = count // hardware.per_host
        count = (
            count + 1 if not hosts else hardware.per_host * (hosts + 1 if hosts < 64 else 2 * hosts)
        )


def ring(ranks: int) -> float:
    """The share of a buffer that each rank sends in an all-gather or a reduce-scatter.

    An all-reduce is both.
    """
    return (ranks - 1) / ranks
