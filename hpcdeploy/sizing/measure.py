"""Runs the batch sweep on one GPU or CPU of a cluster, in a deployed environment, and sets it
beside the roofline.
"""

import json
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hpcdeploy import catalog
from hpcdeploy.agent.schedulers import slurm
from hpcdeploy.base.problems import BadInput, Failure, Problem
from hpcdeploy.checks.engine.survey import Survey, reason
from hpcdeploy.checks.suites.scheduler import idle_hosts
from hpcdeploy.remote.ask import Unknown, unreachable_problems
from hpcdeploy.sizing import hardware, hub, inference
from hpcdeploy.sizing.hardware import Hardware
from hpcdeploy.sizing.inference import Serving
from hpcdeploy.sizing.model import Model
from hpcdeploy.spec.cluster import Cluster, Host
from hpcdeploy.spec.text import read_text

MAX_TEXT_BYTES = 32 * 2**10
_MINUTES = 60
_HERE = Path(__file__).parent


class Row(NamedTuple):
    batch: int
    seconds_per_token: float
    predicted_seconds_per_token: float
    tokens_per_second: float
    bandwidth_utilisation: float


class Score(NamedTuple):
    weight_bits: int
    task: str
    metric: str
    score: float
    # The standard error of the score.
    error: float | None
    # Predicted, since rounded weights are still held and multiplied at full width.
    weight_bytes: int
    tokens_per_second: float


class Measured(NamedTuple):
    host: str
    hardware: Hardware
    run: Serving
    rows: list[Row]
    # By the bits of a weight, starting with the model as it is.
    perplexity: dict[int, float]
    quality: list[Score]
    # Whether the times include Python's own, since the model did not run as a CUDA graph.
    eager: bool


def measure(
    cluster: Cluster,
    partition: str | None,
    environment: str,
    name: str,
    model: Model,
    run: Serving,
    text: Path | None,
    tasks: Sequence[str],
) -> Measured:
    """`name` is what the user typed for the model, and `run.batch` the largest batch to try."""
    passage = _read_text(text or _HERE / "passage.txt")
    partition, members = hardware.partition_hosts(cluster, partition)
    having = set(cluster.environment_hosts(environment))
    survey = Survey(cluster, [host for host in members if host in having])
    host = _free_host(survey, partition)
    gpus = hardware.of_hosts(cluster, [host])
    # A CPU computes at 32 bits. Its speeds come back with the sweep.
    memory = survey.machines[host.name].memory
    device = (
        gpus[0]
        if gpus
        else Hardware(catalog.Gpu("cpu", (), None, memory, 0, None, None, 0), 1, 1, 0, "")
    )
    bits = 16 if gpus else 32
    device, run = device._replace(gpus=1), Serving(run.context, run.batch, bits, bits)
    sizes = (2**power for power in range(run.batch.bit_length()))
    if not (
        batches := [
            size for size in sizes if inference.fits(model, device, run._replace(batch=size))
        ]
    ):
        message = f"The model does not fit on one {device.gpu.name} at {bits} bits."
        raise BadInput(
            Problem(
                "usage",
                message,
                "Measure a smaller model, or a shorter --context.",
                path="--measure",
            )
        )

    request = {
        "model": _location(cluster, name),
        "context": run.context,
        "batches": batches,
        "text": passage,
        "tasks": tasks,
        "questions": questions() if "basics" in tasks else [],
    }
    argument = json.dumps({**request, "device": "cuda" if gpus else "cpu"}, ensure_ascii=False)
    script = (
        f'"$CONDA_PREFIX/bin/python" -c {shlex.quote((_HERE / "sweep.py").read_text("utf-8"))} '
        f"{shlex.quote(argument)}"
    )
    minutes = minutes_for(cluster, partition)
    if partition:
        script = f"{slurm.srun_alone(partition, [host.name], minutes, 1 if gpus else 0)} {script}"
    answer = survey.ask({host.name: survey.as_user(host, script, 60 * minutes, environment)})[
        host.name
    ]
    if isinstance(answer, Unknown) or answer.code:
        remedy = (
            f"Check that {environment} is applied and has pytorch and transformers, "
            "and that the host has the model."
        )
        raise Failure(
            Problem("measure", f"The sweep failed on {host.name}: {reason(answer)}.", remedy)
        )

    result = json.loads(answer.out.splitlines()[-1])
    if peaks := result["peaks"]:
        processor = device.gpu._replace(**peaks)
        device = device._replace(
            gpu=processor, bandwidth=processor.bandwidth, bandwidth_source="measured in this run"
        )
    rows = []
    for size, seconds in ((int(size), seconds) for size, seconds in result["steps"].items()):
        predicted = inference.point(model, device, run._replace(batch=size)).seconds_per_token
        used = inference.bytes_read(model, run, size) / seconds / device.gpu.bandwidth
        rows.append(Row(size, seconds, predicted, size / seconds, used))
    quality = []
    for width, scores in result["quality"].items():
        narrow = run.with_bits(int(width))._replace(batch=1)
        costs = (
            inference.memory(model, narrow).weights,
            inference.point(model, device, narrow).tokens_per_second,
        )
        quality += [
            Score(int(width), own["task"], own["metric"], own["score"], own["error"], *costs)
            for own in scores
        ]
    return Measured(
        host.name,
        device,
        run,
        rows,
        {int(bits): value for bits, value in result["perplexity"].items()},
        quality,
        result["eager"],
    )


def minutes_for(cluster: Cluster, partition: str | None) -> int:
    """Slurm never starts a job that asks for more than its partition's limit."""
    limit = cluster.partitions[partition].max_time if partition else None
    return min(_MINUTES, max(limit // 60, 1)) if limit else _MINUTES


def questions() -> list[dict[str, object]]:
    """Of the task `basics`. The right ending takes each place in turn."""
    lines = (_HERE / "basics.txt").read_text("utf-8").splitlines()
    found: list[dict[str, object]] = []
    for number, line in enumerate(line for line in lines if not line.startswith("#")):
        start, right, *endings = line.split("|")
        endings.insert(number % 3, right)
        found.append({"start": start, "endings": endings, "right": number % 3})
    return found


def _read_text(path: Path) -> str:
    text = read_text(path, "Give a text file.")
    # It travels as one argument, inside JSON and quoted twice, and Linux takes 128 KiB.
    if (
        len(shlex.quote(shlex.quote(json.dumps(text, ensure_ascii=False))).encode())
        > 2 * MAX_TEXT_BYTES
        or len(text) > MAX_TEXT_BYTES
    ):
        raise BadInput(
            Problem(
                "limit", "The text is longer than 32 KiB.", "Give a part of it.", file=str(path)
            )
        )
    return text


def _free_host(survey: Survey, partition: str | None) -> Host:
    cluster, hosts = survey.cluster, survey.hosts
    if not hosts and survey.unreachable:
        raise Failure(*unreachable_problems(cluster, survey.unreachable))
    if partition and not survey.scheduler.starts_ranks:
        raise BadInput(
            Problem(
                "unsupported", f"This version cannot submit to {cluster.scheduler}.", "Use Slurm."
            )
        )
    if partition:
        found = survey.nodes()
        hosts = (
            []
            if isinstance(found, str)
            else [cluster.hosts[name] for name in idle_hosts(survey, found, partition)]
        )
    if not hosts:
        raise Failure(
            Problem(
                "measure",
                "No host that has the environment is idle.",
                "Try later, or another --partition.",
            )
        )
    return max(hosts, key=lambda host: bool(host.group.spec.gpus))


def _location(cluster: Cluster, name: str) -> str:
    """Where the host finds the weights.

    Another machine looks at the same path, or asks the hub itself.
    """
    if not hub.is_name(name):
        return os.path.abspath(name if os.path.isdir(name) else os.path.dirname(name))
    wanted = [
        "config.json",
        "model*.safetensors*",
        "tokenizer*",
        "vocab.json",
        "merges.txt",
        "*_config.json",
    ]
    return str(hub.download(name, wanted)) if cluster.connection == "local" else name
