"""What training and inference share: memory by purpose, and the ways to split a model."""

from collections.abc import Iterator
from typing import NamedTuple

from hpcdeploy.agent.problems import BadInput, Problem
from hpcdeploy.sizing.hardware import Hardware
from hpcdeploy.sizing.model import Model

MOST_GPUS = 65536


class Memory(NamedTuple):
    """Bytes on the fullest GPU."""

    weights: int
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0
    kv_cache: int = 0


def check_split(model: Model, gpus: int, tensor: int, pipeline: int) -> None:
    def refuse(message: str, remedy: str) -> BadInput:
        return BadInput(Problem("usage", message, remedy))

    if model.heads % tensor:
        raise refuse(
            f"{tensor} tensor-parallel ranks do not divide {model.heads} heads.", "Change --tp."
        )
    if pipeline > model.layers:
        raise refuse(
            f"{pipeline} pipeline stages are more than the {model.layers} layers.", "Lower --pp."
        )
    if gpus % (tensor * pipeline):
        raise refuse(
            f"Groups of {tensor} x {pipeline} GPUs do not divide {gpus}.",
            "Change --gpus, --tp or --pp.",
        )


def splits(model: Model, hardware: Hardware) -> list[tuple[int, int]]:
    """Each (tensor, pipeline) that divides the GPUs.

    Tensor parallelism talks most, and stays within a host.
    """
    count = hardware.gpus
    return [
        (tensor, pipeline)
        for tensor in range(1, min(hardware.per_host, count) + 1)
        if not (
            model.heads % tensor
            or count % tensor
            or (count > hardware.per_host and hardware.per_host % tensor)
        )
        for pipeline in range(1, min(model.layers, count // tensor) + 1)
        if not count // tensor % pipeline
    ]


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
