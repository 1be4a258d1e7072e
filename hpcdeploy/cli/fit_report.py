"""The answers of `fit`, as JSON and as tables.

Plain text, because importing Rich would take longer than the rest.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from hpcdeploy.agent.report import Report
from hpcdeploy.sizing import inference
from hpcdeploy.sizing.answer import Answer, flags
from hpcdeploy.sizing.hardware import USABLE
from hpcdeploy.sizing.inference import Point, Serving
from hpcdeploy.sizing.model import Model

if TYPE_CHECKING:
    from hpcdeploy.sizing.measure import Measured


def write(
    report: Report,
    name: str,
    model: Model,
    answers: list[Answer],
    latency: float | None,
    measured: "Measured | None",
) -> None:
    run = answers[0].run
    kv_bytes = inference.kv_bytes_per_token(model, run.kv_bits if isinstance(run, Serving) else 16)
    active = round(model.parameters - model.body + model.body_used_by(1))
    documents = [_document(answer) for answer in answers]
    report.fields |= {
        "family": model.family,
        "estimated": model.estimated,
        "parameters": model.parameters,
        "active_parameters": active,
        "kv_bytes_per_token": kv_bytes,
        "fits": answers[0].fits,
        "bytes_per_gpu": documents[0]["bytes_per_gpu"],
        "hardware": documents,
        "measured": measured
        and {
            "host": measured.host,
            "batches": [row._asdict() for row in measured.rows],
            "perplexity": [
                {"weight_bits": bits, "value": value} for bits, value in measured.perplexity.items()
            ],
        },
    }
    used = f", {active:,} for each token" if model.experts else ""
    lines = [
        f"{name}: {model.parameters:,} parameters{used}; {kv_bytes:,} bytes of KV cache a token."
    ]
    if model.estimated:
        shape = f"{model.layers} layers of width {model.hidden} with {model.kv_heads} KV heads"
        lines.append(f"ESTIMATE: a size has no shape, so cache and activations assume {shape}.")
    if isinstance(run, Serving):
        lines.append(f"Serving with {run.weight_bits}-bit weights and a {run.kv_bits}-bit cache.")
    else:
        lines.append(f"Training with Adam in {run.precision} precision.")
    lines[-1] += f" Batch {run.batch}, context {run.context}."
    blocks = [lines, _memory(answers), [line for answer in answers for line in _verdict(answer)]]
    blocks.append(
        [*_curves(answers), *_bests(answers, latency)]
        if isinstance(run, Serving)
        else _steps(answers)
    )
    blocks += [_measured(measured)] if measured else []
    report.print("\n\n".join("\n".join(block) for block in blocks))


def _document(answer: Answer) -> dict[str, Any]:
    kind = answer.hardware
    return {
        "gpu": kind.gpu.name,
        "gpus": kind.gpus,
        "layout": answer.run._asdict() | {"replicas": answer.run.replicas(kind)},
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


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.rjust(w) if index else cell.ljust(w)
            for index, (cell, w) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]


def _title(answer: Answer) -> str:
    return f"{answer.hardware.gpus} x {answer.hardware.gpu.name}"


def _memory(answers: list[Answer]) -> list[str]:
    rows = {
        key.replace("kv_", "KV "): [a.memory[i] for a in answers]
        for i, key in enumerate(answers[0].memory._fields)
    }
    rows["gathered layer"] = [a.total - sum(a.memory) for a in answers]
    rows["total"] = [a.total for a in answers]
    rows[f"usable ({USABLE:.0%})"] = [round(a.hardware.usable_memory) for a in answers]
    rows["in each host's RAM"] = [a.offloaded_per_host for a in answers]
    body = [
        [name, *(f"{size / 1e9:,.2f}" for size in sizes)]
        for name, sizes in rows.items()
        if any(sizes)
    ]
    return _table([["GB on each GPU", *map(_title, answers)], *body])


def _verdict(answer: Answer) -> Iterator[str]:
    yield f"{_title(answer)}: {'FITS' if answer.fits else 'DOES NOT FIT'} with {flags(answer.run)}."
    if answer.remedies:
        yield f"  It fits there with {', or with '.join(answer.remedies)}."
    if answer.smallest:
        yield f"  The fewest GPUs that do: --gpus {answer.smallest[0]} {answer.smallest[1]}."
    else:
        yield (
            "  No number of these GPUs is enough. "
            "Lower --context or --batch, or take a GPU with more memory."
        )


def _steps(answers: list[Answer]) -> list[str]:
    rows = [["Seconds a step, lower bounds", *map(_title, answers)]]
    for key in dict.fromkeys(key for answer in answers for key in answer.step_seconds or ()):
        times = [(answer.step_seconds or {}).get(key, 0) for answer in answers]
        rows.append(
            [
                key.replace("_", " "),
                *("unknown" if time is None else f"{time:.3f}" for time in times),
            ]
        )
    if any(costs := [answer.cost_per_million_tokens for answer in answers]):
        rows.append(
            [
                "cost of 1M tokens, at least",
                *(f"{cost:.3g}" if cost else "unknown" for cost in costs),
            ]
        )
    no_fabric = any(a.hardware.link(a.hardware.gpus) is None for a in answers)
    return (
        _table(rows)
        + ["Across hosts it needs --fabric, or a network's `speed` in the cluster file."]
        * no_fabric
    )


def _curves(answers: list[Answer]) -> list[str]:
    def cells(point: Point) -> list[str]:
        if not point.fits:
            return ["-", "-", "no room", *["-"] * priced]
        cost = [f"{point.cost_per_million_tokens:.3g}"] if priced else []
        return [
            f"{point.tokens_per_second:,.0f}",
            f"{point.seconds_per_token * 1000:.2f}",
            point.limit,
            *cost,
        ]

    priced = answers[0].hardware.price is not None
    heads = ["tokens/s <=", "ms/token >=", "limit", *["cost/1M >="] * priced]
    rows = [
        ["", *(cell for a in answers for cell in [_title(a), *[""] * (len(heads) - 1)])],
        ["batch", *heads * len(answers)],
    ]
    for batch in (2**power for power in range(inference.LARGEST_BATCH.bit_length())):
        points = [answer.curve[batch - 1] for answer in answers if answer.curve]
        rows.append([str(batch), *(cell for point in points for cell in cells(point))])
        if not any(point.fits for point in points):
            break
    return ["Roofline bounds. Real servers reach a part of them.", *_table(rows)]


def _bests(answers: list[Answer], latency: float | None) -> Iterator[str]:
    within = f" within {latency * 1000:g} ms a token" if latency else ""
    for answer in answers:
        kind, best = answer.hardware, answer.best
        found = (
            f"best batch{within} is {best.batch}, at most {best.tokens_per_second:,.0f} tokens/s"
            if best
            else f"no batch fits{within}"
        )
        yield (
            f"{_title(answer)}: {found}. "
            f"Memory bandwidth {kind.bandwidth / 1e9:,.0f} GB/s ({kind.bandwidth_source})."
        )


def _measured(measured: "Measured") -> list[str]:
    rows = [["batch", "tokens/s", "ms/token", "predicted >=", "bandwidth used"]]
    for row in measured.rows:
        times = (
            f"{seconds * 1000:.2f}"
            for seconds in (row.seconds_per_token, row.predicted_seconds_per_token)
        )
        rows.append(
            [
                str(row.batch),
                f"{row.tokens_per_second:,.0f}",
                *times,
                f"{row.bandwidth_utilisation:.0%}",
            ]
        )
    first = next(iter(measured.perplexity.values()))
    changes = ", ".join(
        f"{value:.2f} at {bits} bits ({value / first - 1:+.1%})"
        for bits, value in measured.perplexity.items()
    )
    return [f"Measured on {measured.host}:", *_table(rows), f"Perplexity: {changes}."]
