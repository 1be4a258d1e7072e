"""What `fit` found, in the form of its JSON document."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from hpcdeploy.base.outcome import Outcome
from hpcdeploy.sizing import inference, launch
from hpcdeploy.sizing.answer import Answer
from hpcdeploy.sizing.inference import Serving
from hpcdeploy.sizing.model import Model

if TYPE_CHECKING:
    from hpcdeploy.sizing.measure import Measured


@dataclass(frozen=True)
class Sizing:
    name: str
    model: Model
    answers: list[Answer]
    latency: float | None
    measured: "Measured | None"

    @property
    def checkpoint(self) -> str:
        """As an engine is told it."""
        is_file = self.name.endswith(".json")
        return "MODEL" if self.model.counted_from == "size" or is_file else self.name


@dataclass
class FitResult(Outcome):
    family: str | None = None
    counted_from: str | None = None
    estimated: bool | None = None
    quantisation: str | None = None
    parameters: int | None = None
    active_parameters: int | None = None
    kv_bytes_per_token: int | None = None
    # Of layers that keep a state, whatever the sequence's length.
    state_bytes_per_sequence: int | None = None
    fits: bool | None = None
    bytes_per_gpu: dict[str, int] | None = None
    hardware: list[dict[str, object]] = field(default_factory=list)
    measured: dict[str, object] | None = None
    sizing: Sizing | None = field(default=None, init=False, repr=False)

    def describe(self, sizing: Sizing) -> None:
        model, first = sizing.model, sizing.answers[0]
        self.sizing = sizing
        self.family = model.family
        self.counted_from = model.counted_from
        self.estimated = model.counted_from == "size"
        self.quantisation = model.quantisation.name if model.quantisation else None
        self.parameters = model.parameters
        self.active_parameters = model.active_parameters
        kv_bits = first.run.kv_bits if isinstance(first.run, Serving) else 16
        self.kv_bytes_per_token = inference.kv_bytes_per_token(model, kv_bits)
        self.state_bytes_per_sequence = sum(layer.state for layer in model.layers)
        self.fits = first.fits
        self.bytes_per_gpu = first.memory._asdict()
        self.hardware = [_document(sizing.checkpoint, answer) for answer in sizing.answers]
        if measured := sizing.measured:
            self.measured = {
                "host": measured.host,
                "batches": [row._asdict() for row in measured.rows],
                "perplexity": [
                    {"weight_bits": bits, "value": value}
                    for bits, value in measured.perplexity.items()
                ],
                "quality": [score._asdict() for score in measured.quality],
            }


def _document(name: str, answer: Answer) -> dict[str, Any]:
    kind = answer.hardware
    return {
        "gpu": kind.gpu.name,
        "gpus": kind.gpus,
        "layout": answer.run._asdict() | {"replicas": answer.run.replicas(kind)},
        "command": launch.command(name, kind, answer.run),
        "fits": answer.fits,
        "bytes_per_gpu": answer.memory._asdict(),
        "total_bytes": answer.total,
        "usable_bytes": round(kind.usable_memory),
        "offloaded_bytes_per_host": answer.offloaded_per_host,
        "memory_bandwidth": {"bytes_per_second": kind.bandwidth, "source": kind.bandwidth_source},
        "smallest": answer.smallest and {"gpus": answer.smallest[0], "flags": answer.smallest[1]},
        "remedies": answer.remedies,
        "step_seconds": answer.step_seconds,
        "cost_per_million_tokens": answer.cost_per_million_tokens,
        "curve": answer.curve and [point._asdict() for point in answer.curve],
        "best": answer.best and answer.best._asdict(),
    }
