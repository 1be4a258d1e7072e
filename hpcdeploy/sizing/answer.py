"""Puts the arithmetic together into the answer for one kind of GPU."""

from collections.abc import Iterator
from typing import NamedTuple

from hpcdeploy.sizing import inference, training
from hpcdeploy.sizing.hardware import Hardware
from hpcdeploy.sizing.inference import Point, Serving
from hpcdeploy.sizing.layout import Memory, check_split
from hpcdeploy.sizing.model import Model
from hpcdeploy.sizing.training import Training


class Answer(NamedTuple):
    hardware: Hardware
    run: Training | Serving
    memory: Memory
    total: int
    fits: bool
    # The fewest GPUs that would do, and the flags that ask for that.
    smallest: tuple[int, str] | None
    # Flags to add that make it fit on the given GPUs.
    remedies: list[str]
    offloaded_per_host: int = 0
    step_seconds: dict[str, float | None] | None = None
    curve: list[Point] | None = None
    best: Point | None = None

    @property
    def cost_per_million_tokens(self) -> float | None:
        """A lower bound: at the best batch, or with a training step's computing and communicating
        wholly overlapped.
        """
        if not self.step_seconds:
            return self.best.cost_per_million_tokens if self.best else None
        run, known = self.run, [seconds for seconds in self.step_seconds.values() if seconds]
        tokens = run.context * run.batch * run.pipeline * run.replicas(self.hardware)
        return self.hardware.cost_per_million_tokens(tokens / max(known)) if known else None


def for_training(model: Model, hardware: Hardware, run: Training) -> Answer:
    check_split(model, hardware.gpus, run.tensor, run.pipeline, run.expert)
    needs, found = training.needs(model, hardware, run), training.smallest(model, hardware, run)
    layouts = (
        training.simplest_layout(model, hardware, run._replace(offload=on))
        for on in (run.offload, True)
    )
    remedy = None if needs.fit(hardware) else next(filter(None, layouts), None)
    return Answer(
        hardware,
        run,
        needs.memory,
        needs.total,
        needs.fit(hardware),
        (found[0].gpus, flags(found[1])) if found else None,
        [flags(remedy)] if remedy else [],
        needs.offloaded_per_host,
        training.step_seconds(model, hardware, run),
    )


def for_inference(model: Model, hardware: Hardware, run: Serving, latency: float | None) -> Answer:
    check_split(model, hardware.gpus, run.tensor, run.pipeline, run.expert, run.as_stored)
    memory, fits = inference.memory(model, run), inference.fits(model, hardware, run)
    found, curve = inference.smallest(model, hardware, run), inference.curve(model, hardware, run)
    smallest = (found[0].gpus, flags(found[1])) if found else None
    remedies = [] if fits else list(_serving_remedies(model, hardware, run))
    best = inference.best(curve, latency)
    return Answer(
        hardware, run, memory, sum(memory), fits, smallest, remedies, curve=curve, best=best
    )


def _serving_remedies(model: Model, hardware: Hardware, run: Serving) -> Iterator[str]:
    """The mildest step of each kind that is enough by itself, or else both kinds of quantisation
    together.
    """
    halves = [2**power for power in range(27, -1, -1)]
    steps = {
        "--weight-bits": [
            (bits, run.with_bits(bits)) for bits in (16, 8, 4) if bits < run.weight_bits
        ],
        "--kv-bits": [(bits, run._replace(kv_bits=bits)) for bits in (16, 8, 4)],
        "--batch": [(size, run._replace(batch=size)) for size in halves if size < run.batch],
        "--context": [
            (size, run._replace(context=size)) for size in halves if 512 <= size < run.context
        ],
    }
    enough = {
        flag: [value for value, one in own if inference.fits(model, hardware, one)]
        for flag, own in steps.items()
    }
    yield from (f"{flag} {values[0]}" for flag, values in enough.items() if values)
    if not any(enough.values()) and inference.fits(
        model, hardware, run.with_bits(4)._replace(kv_bits=4)
    ):
        yield "--weight-bits 4 --kv-bits 4"


def flags(run: Training | Serving) -> str:
    """The layout as `fit` takes it."""
    text = f"--tp {run.tensor} --pp {run.pipeline}"
    if run.expert > 1:
        text += f" --ep {run.expert}"
    if isinstance(run, Serving):
        return text
    return (
        f"--zero {run.zero} {text} --recompute {run.recompute}{' --offload' if run.offload else ''}"
    )
