"""fit: its flags, checked against each other, become one answer for each kind of GPU."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, get_args

from hpcdeploy.base.problems import BadInput, Problem
from hpcdeploy.base.suggest import sentences, suggest
from hpcdeploy.operations.fit_result import FitResult, Sizing
from hpcdeploy.operations.listener import Listener
from hpcdeploy.operations.source import Source
from hpcdeploy.sizing import answer, hardware, inference
from hpcdeploy.sizing.hardware import Hardware
from hpcdeploy.sizing.inference import Serving
from hpcdeploy.sizing.layout import FORMATS, MOST_GPUS
from hpcdeploy.sizing.model import Model
from hpcdeploy.sizing.plot import check_plot, plot
from hpcdeploy.sizing.source import find_model
from hpcdeploy.sizing.training import Precision, Recompute, Training
from hpcdeploy.spec import values
from hpcdeploy.spec.cluster import Cluster

if TYPE_CHECKING:
    from hpcdeploy.sizing.measure import Measured

DEFAULT_GPU = "h100-sxm"
DEFAULT_CONTEXT = 4096
_RANGES = {
    "gpus": (1, MOST_GPUS),
    "gpus_per_host": (1, 256),
    "context": (1, 10**8),
    "batch": (1, 10**6),
    "tp": (1, MOST_GPUS),
    "pp": (1, MOST_GPUS),
    "ep": (1, MOST_GPUS),
    "zero": (0, 3),
    "lora": (1, 4096),
    "qlora": (1, 4096),
}
_CHOICES = {
    "precision": get_args(Precision),
    "recompute": get_args(Recompute),
    "weight_bits": tuple(FORMATS),
    "kv_bits": tuple(inference.KV_BYTES),
}
_NEEDS = {
    "train": ("zero", "precision", "recompute", "offload", "lora", "qlora"),
    "cluster": ("partition", "measure", "lab"),
    "measure": ("env", "text", "quality"),
}
_EXCLUDES = {
    "train": ("weight_bits", "kv_bits", "latency", "plot", "measure"),
    "cluster": ("gpu", "gpus_per_host", "fabric"),
    "measure": ("gpus", "tp", "pp", "ep", "weight_bits", "kv_bits"),
    "lora": ("qlora",),
}


class FitRequest(NamedTuple):
    """None stands for a flag that was not given."""

    model: str
    gpu: Sequence[str] | None = None
    gpus: int | None = None
    gpus_per_host: int | None = None
    fabric: str | None = None
    price: Sequence[float] | None = None
    cluster: Path | None = None
    partition: str | None = None
    context: int | None = None
    batch: int | None = None
    tp: int | None = None
    pp: int | None = None
    ep: int | None = None
    train: bool = False
    zero: int | None = None
    precision: Precision | None = None
    recompute: Recompute | None = None
    offload: bool = False
    lora: int | None = None
    qlora: int | None = None
    weight_bits: int | None = None
    kv_bits: int | None = None
    latency: str | None = None
    plot: Path | None = None
    measure: bool = False
    env: str | None = None
    text: Path | None = None
    quality: str | None = None
    lab: bool = False


def fit(request: FitRequest, listener: Listener) -> FitResult:
    result = FitResult()
    with result.catching():
        if problems := _mistakes(request):
            raise BadInput(*problems)
        latency = _latency(request.latency)
        if request.plot:
            check_plot(request.plot)
        cluster = (
            Source(request.cluster, request.lab).load(result, listener) if request.cluster else None
        )
        model, warnings = find_model(request.model)
        result.add(warnings)
        context = request.context or min(model.longest_context or DEFAULT_CONTEXT, DEFAULT_CONTEXT)
        if model.longest_context and context > model.longest_context:
            message = f"The model was made for {model.longest_context} tokens."
            result.warn([_usage("context", message, "Check that it copes.")])

        measured = None
        if request.measure and cluster:
            measured = _measure(cluster, request, model, context, listener)
            if measured.eager:
                message = "The model does not run as a CUDA graph, so the times include Python's."
                result.warn([_usage("measure", message, "Expect a server to be faster.")])
            (kind,) = _priced([measured.hardware], request)
            answers = [answer.for_inference(model, kind, measured.run._replace(batch=1), latency)]
        else:
            kinds = _priced(_hardware(cluster, request), request)
            answers = [_answer(model, kind, request, context, latency) for kind in kinds]
        result.describe(Sizing(request.model, model, answers, latency, measured))
        if request.plot:
            times = {row.batch: row.seconds_per_token for row in measured.rows} if measured else {}
            plot(
                request.plot,
                f"{request.model}, {context} tokens of context",
                answers,
                latency,
                times,
            )
    return result


def _measure(
    cluster: Cluster, request: FitRequest, model: Model, context: int, listener: Listener
) -> "Measured":
    from hpcdeploy.sizing.measure import measure

    environment = _environment(cluster, request, model, context)
    run = Serving(context, request.batch or inference.LARGEST_BATCH)
    tasks = re.findall(r"[^,\s]+", request.quality or "")
    listener.doing(f"Running {request.model} in {environment}")
    return measure(
        cluster, request.partition, environment, request.model, model, run, request.text, tasks
    )


def _usage(key: str, message: str, remedy: str) -> Problem:
    return Problem("usage", message, remedy, path=f"--{key.replace('_', '-')}")


def _mistakes(request: FitRequest) -> list[Problem]:
    given = {
        key: value
        for key, value in request._asdict().items()
        if value is not None and value is not False
    }
    problems = []
    for key, value in given.items():
        if key in _RANGES and not _RANGES[key][0] <= value <= _RANGES[key][1]:
            problems.append(
                _usage(key, f"{value} is not allowed.", "Give {} to {}.".format(*_RANGES[key]))
            )
        if key in _CHOICES and value not in _CHOICES[key]:
            problems.append(
                _usage(
                    key,
                    f"{value} is not allowed.",
                    f"Choose from {', '.join(map(str, _CHOICES[key]))}.",
                )
            )
        for other in (
            other for other, keys in _NEEDS.items() if key in keys and other not in given
        ):
            problems.append(
                _usage(
                    key, f"It has a meaning only with --{other}.", "Add that, or leave this out."
                )
            )
        for other in (other for other, keys in _EXCLUDES.items() if key in keys and other in given):
            problems.append(
                _usage(key, f"It has no meaning with --{other}.", "Leave one of them out.")
            )
    if not all(math.isfinite(price) and price >= 0 for price in request.price or ()):
        problems.append(
            _usage("price", "It is not a price.", "Give what one GPU costs for an hour, as 2.50.")
        )
    return problems


def _latency(text: str | None) -> float | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"([0-9]*\.?[0-9]+) ?(ms|s)", text.strip())) or not float(
        match[1]
    ):
        raise BadInput(
            _usage(
                "latency",
                f"{text!r} is not a time.",
                "Give it for one token, with a unit, as 50ms.",
            )
        )
    return float(match[1]) / (1000 if match[2] == "ms" else 1)


def _hardware(cluster: Cluster | None, request: FitRequest) -> list[Hardware]:
    least = max(request.tp or 1, request.ep or 1) * (request.pp or 1)
    if not cluster:
        try:
            fabric = values.bandwidth(request.fabric) if request.fabric else None
        except ValueError as error:
            raise BadInput(_usage("fabric", *sentences(error))) from None
        kinds = [
            hardware.named(gpu, request.gpus or least, request.gpus_per_host or 8)
            for gpu in request.gpu or [DEFAULT_GPU]
        ]
        return [kind._replace(fabric=fabric) for kind in kinds]
    if not (
        kinds := hardware.of_hosts(cluster, hardware.partition_hosts(cluster, request.partition)[1])
    ):
        message = "These hosts declare no GPUs, or only ones that MIG splits."
        raise BadInput(_usage("cluster", message, "Name another --partition, or use --gpu."))
    # Training takes the whole partition, and serving one host of it.
    counts = [
        request.gpus or (kind.gpus if request.train else max(kind.per_host, least))
        for kind in kinds
    ]
    if not (
        enough := [
            k._replace(gpus=count)
            for k, count in zip(kinds, counts, strict=True)
            if count <= k.gpus
        ]
    ):
        message = f"The partition has at most {max(kind.gpus for kind in kinds)} GPUs of one kind."
        raise BadInput(
            _usage(
                "gpus",
                message,
                "Ask for fewer, or use --gpu for hardware that you do not have yet.",
            )
        )
    return enough


def _priced(kinds: list[Hardware], request: FitRequest) -> list[Hardware]:
    if request.price and len(request.price) != len(kinds):
        order = ", ".join(kind.gpu.name for kind in kinds)
        raise BadInput(
            _usage("price", "Each kind of GPU needs one.", f"Give them in this order: {order}.")
        )
    return [
        kind._replace(price=request.price[index]) if request.price else kind
        for index, kind in enumerate(kinds)
    ]


def _answer(
    model: Model, kind: Hardware, request: FitRequest, context: int, latency: float | None
) -> answer.Answer:
    batch, tensor, pipeline, expert = (
        n or 1 for n in (request.batch, request.tp, request.pp, request.ep)
    )
    if request.train:
        training = Training(
            context,
            batch,
            request.precision or "mixed",
            request.zero or 0,
            tensor,
            pipeline,
            request.recompute or "attention",
            request.offload,
            expert,
            request.lora or request.qlora or 0,
            bool(request.qlora),
        )
        return answer.for_training(model, kind, training)
    weight_bits = request.weight_bits or model.stored_bits
    kv_bits = request.kv_bits or (model.quantisation.kv_bits if model.quantisation else 16)
    as_stored = bool(model.quantisation) and weight_bits == model.stored_bits
    run = Serving(context, batch, weight_bits, kv_bits, tensor, pipeline, expert, as_stored)
    if not (request.tp or request.pp or request.ep):
        run = inference.spread(model, kind, run)
    return answer.for_inference(model, kind, run, latency)


def _environment(cluster: Cluster, request: FitRequest, model: Model, context: int) -> str:
    """The environment to measure in, once it is clear that there is something to measure."""
    if model.counted_from == "size":
        raise BadInput(
            _usage(
                "measure", "A size has no weights to run.", "Give a folder or a name on the hub."
            )
        )
    if not 8 <= context <= (model.longest_context or context):
        raise BadInput(
            _usage(
                "context",
                f"The model cannot be run with {context} tokens.",
                "Give 8 or more, within its length.",
            )
        )
    names = list(cluster.spec.environments)
    if (name := request.env or (names[0] if len(names) == 1 else "")) not in names:
        message = (
            f"There is no environment {name!r}." if name else "Say which environment to run in."
        )
        raise BadInput(
            _usage(
                "env", message, suggest(name, names, "Declare one with pytorch and transformers.")
            )
        )
    return name
