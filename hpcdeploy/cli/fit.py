"""fit: its flags, checked against each other, become one answer for each kind of GPU."""

import math
import re
from pathlib import Path
from typing import NamedTuple, get_args

from hpcdeploy.agent.problems import BadInput, Problem
from hpcdeploy.agent.report import Report
from hpcdeploy.agent.suggest import sentences, suggest
from hpcdeploy.cli import fit_report
from hpcdeploy.operations.listener import Listener
from hpcdeploy.operations.source import Source
from hpcdeploy.sizing import answer, hardware, inference
from hpcdeploy.sizing.hardware import Hardware
from hpcdeploy.sizing.inference import Serving
from hpcdeploy.sizing.layout import MOST_GPUS
from hpcdeploy.sizing.model import Model
from hpcdeploy.sizing.plot import check_plot, plot
from hpcdeploy.sizing.source import find_model
from hpcdeploy.sizing.training import Precision, Recompute, Training
from hpcdeploy.spec import values
from hpcdeploy.spec.cluster import Cluster

DEFAULT_GPU = "h100-sxm"
DEFAULT_CONTEXT = 4096
_RANGES = {
    "gpus": (1, MOST_GPUS),
    "gpus_per_host": (1, 256),
    "context": (1, 10**8),
    "batch": (1, 10**6),
    "tp": (1, MOST_GPUS),
    "pp": (1, MOST_GPUS),
    "zero": (0, 3),
}
_CHOICES = {
    "precision": get_args(Precision),
    "recompute": get_args(Recompute),
    "weight_bits": tuple(inference.WEIGHT_BYTES),
    "kv_bits": tuple(inference.KV_BYTES),
}
_NEEDS = {
    "train": ("zero", "precision", "recompute", "offload"),
    "cluster": ("partition", "measure", "lab"),
    "measure": ("env", "text"),
}
_EXCLUDES = {
    "train": ("weight_bits", "kv_bits", "latency", "plot", "measure"),
    "cluster": ("gpu", "gpus_per_host", "fabric"),
    "measure": ("gpus", "tp", "pp", "weight_bits", "kv_bits"),
}


class Flags(NamedTuple):
    """None stands for a flag that was not given."""

    gpu: list[str] | None
    gpus: int | None
    gpus_per_host: int | None
    fabric: str | None
    price: list[float] | None
    cluster: Path | None
    partition: str | None
    context: int | None
    batch: int | None
    tp: int | None
    pp: int | None
    train: bool
    zero: int | None
    precision: Precision | None
    recompute: Recompute | None
    offload: bool
    weight_bits: int | None
    kv_bits: int | None
    latency: str | None
    plot: Path | None
    measure: bool
    env: str | None
    text: Path | None
    lab: bool


def fit(report: Report, name: str, flags: Flags) -> None:
    if problems := _mistakes(flags):
        raise BadInput(*problems)
    latency = _latency(flags.latency)
    if flags.plot:
        check_plot(flags.plot)
    cluster = Source(flags.cluster, flags.lab).load(report, Listener()) if flags.cluster else None
    model, warnings = find_model(name)
    report.add(warnings)
    context = flags.context or min(model.longest_context or DEFAULT_CONTEXT, DEFAULT_CONTEXT)
    if model.longest_context and context > model.longest_context:
        report.warn(
            [
                _usage(
                    "context",
                    f"The model was made for {model.longest_context} tokens.",
                    "Check that it copes.",
                )
            ]
        )

    measured = None
    if flags.measure and cluster:
        from hpcdeploy.sizing.measure import measure

        environment, largest = (
            _environment(cluster, flags, model, context),
            flags.batch or inference.LARGEST_BATCH,
        )
        with Listener() as progress:
            progress.doing(f"Running {name} in {environment}")
            measured = measure(
                cluster,
                flags.partition,
                environment,
                name,
                model,
                Serving(context, largest),
                flags.text,
            )
        (kind,) = _priced([measured.hardware], flags)
        answers = [answer.for_inference(model, kind, measured.run._replace(batch=1), latency)]
    else:
        answers = [
            _answer(model, kind, flags, context, latency)
            for kind in _priced(_hardware(cluster, flags), flags)
        ]
    fit_report.write(report, name, model, answers, latency, measured)
    if flags.plot:
        times = {row.batch: row.seconds_per_token for row in measured.rows} if measured else {}
        plot(flags.plot, f"{name}, {context} tokens of context", answers, latency, times)


def _usage(key: str, message: str, remedy: str) -> Problem:
    return Problem("usage", message, remedy, path=f"--{key.replace('_', '-')}")


def _mistakes(flags: Flags) -> list[Problem]:
    given = {
        key: value
        for key, value in flags._asdict().items()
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
    if not all(math.isfinite(price) and price >= 0 for price in flags.price or ()):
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


def _hardware(cluster: Cluster | None, flags: Flags) -> list[Hardware]:
    least = (flags.tp or 1) * (flags.pp or 1)
    if not cluster:
        try:
            fabric = values.bandwidth(flags.fabric) if flags.fabric else None
        except ValueError as error:
            raise BadInput(_usage("fabric", *sentences(error))) from None
        kinds = [
            hardware.named(gpu, flags.gpus or least, flags.gpus_per_host or 8)
            for gpu in flags.gpu or [DEFAULT_GPU]
        ]
        return [kind._replace(fabric=fabric) for kind in kinds]
    if not (
        kinds := hardware.of_hosts(cluster, hardware.partition_hosts(cluster, flags.partition)[1])
    ):
        message = "These hosts declare no GPUs, or only ones that MIG splits."
        raise BadInput(_usage("cluster", message, "Name another --partition, or use --gpu."))
    # Training takes the whole partition, and serving one host of it.
    counts = [
        flags.gpus or (kind.gpus if flags.train else max(kind.per_host, least)) for kind in kinds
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


def _priced(kinds: list[Hardware], flags: Flags) -> list[Hardware]:
    if flags.price and len(flags.price) != len(kinds):
        order = ", ".join(kind.gpu.name for kind in kinds)
        raise BadInput(
            _usage("price", "Each kind of GPU needs one.", f"Give them in this order: {order}.")
        )
    return [
        kind._replace(price=flags.price[index]) if flags.price else kind
        for index, kind in enumerate(kinds)
    ]


def _answer(
    model: Model, kind: Hardware, flags: Flags, context: int, latency: float | None
) -> answer.Answer:
    batch, tensor, pipeline = flags.batch or 1, flags.tp or 1, flags.pp or 1
    if flags.train:
        precision: Precision = flags.precision or "mixed"
        recompute: Recompute = flags.recompute or "attention"
        training = Training(
            context, batch, precision, flags.zero or 0, tensor, pipeline, recompute, flags.offload
        )
        return answer.for_training(model, kind, training)
    run = Serving(context, batch, flags.weight_bits or 16, flags.kv_bits or 16, tensor, pipeline)
    return answer.for_inference(
        model, kind, run if flags.tp or flags.pp else inference.spread(model, kind, run), latency
    )


def _environment(cluster: Cluster, flags: Flags, model: Model, context: int) -> str:
    """The environment to measure in, once it is clear that there is something to measure."""
    if model.estimated:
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
    if (name := flags.env or (names[0] if len(names) == 1 else "")) not in names:
        message = (
            f"There is no environment {name!r}." if name else "Say which environment to run in."
        )
        raise BadInput(
            _usage(
                "env", message, suggest(name, names, "Declare one with pytorch and transformers.")
            )
        )
    return name
