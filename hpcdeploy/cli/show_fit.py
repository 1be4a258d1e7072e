"""The answers of `fit`, as tables.

Plain text, because importing Rich would take longer than the rest.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from hpcdeploy.base.wrapping import show
from hpcdeploy.operations.fit_result import FitResult, Sizing
from hpcdeploy.sizing import inference, launch
from hpcdeploy.sizing.answer import Answer, flags
from hpcdeploy.sizing.hardware import USABLE
from hpcdeploy.sizing.inference import Point, Serving

if TYPE_CHECKING:
    from hpcdeploy.sizing.measure import Measured


_COUNTED = {
    "safetensors": "Counted from the headers of its safetensors files.",
    "transformers": "Counted by building it in transformers, with no weights.",
}


def fit(result: FitResult) -> None:
    if not (sizing := result.sizing):
        return
    answers = sizing.answers
    verdicts = [line for answer in answers for line in _verdict(sizing.checkpoint, answer)]
    blocks = [list(_heading(sizing, result)), _memory(answers), verdicts]
    if isinstance(answers[0].run, Serving):
        blocks.append([*_curves(answers), *_bests(answers, sizing.latency)])
    else:
        blocks.append(_steps(answers))
    if sizing.measured:
        blocks.append(_measured(sizing.measured))
        if sizing.measured.quality:
            blocks.append(_quality(sizing.measured))
    show("\n\n".join("\n".join(block) for block in blocks))


def _heading(sizing: Sizing, result: FitResult) -> Iterator[str]:
    model, run = sizing.model, sizing.answers[0].run
    used = f", {model.active_parameters:,} for each token" if model.experts else ""
    state = (
        f", and {size:,} of state a sequence" if (size := result.state_bytes_per_sequence) else ""
    )
    yield (
        f"{sizing.name}: {model.parameters:,} parameters{used}; "
        f"{result.kv_bytes_per_token:,} bytes of KV cache a token{state}."
    )
    if result.estimated:
        shape = f"{len(model.layers)} layers of width {model.hidden} with 8 KV heads"
        yield f"ESTIMATE: a size has no shape, so cache and activations assume {shape}."
    elif model.counted_from in _COUNTED:
        yield _COUNTED[model.counted_from]
    if isinstance(run, Serving):
        weights = (
            f"the checkpoint's {result.quantisation}" if run.as_stored else f"{run.weight_bits}-bit"
        )
        how = f"Serving with {weights} weights and a {run.kv_bits}-bit cache."
    elif run.lora:
        how = f"Training {'QLoRA' if run.qlora else 'LoRA'} adapters of rank {run.lora} with Adam."
    else:
        how = f"Training with Adam in {run.precision} precision."
    yield f"{how} Batch {run.batch}, context {run.context}."


def _quality(measured: "Measured") -> list[str]:
    rows = [["task", "bits", "score", "standard error", "weights, GB", "tokens/s <="]]
    for own in sorted(measured.quality, key=lambda own: own.task):
        error = "unknown" if own.error is None else f"{own.error:.3f}"
        costs = [f"{own.weight_bytes / 1e9:,.2f}", f"{own.tokens_per_second:,.0f}"]
        rows.append(
            [f"{own.task} ({own.metric})", str(own.weight_bits), f"{own.score:.3f}", error, *costs]
        )
    return [
        "Quality, with weights rounded to nearest. Memory and speed are predicted, at batch 1.",
        *_table(rows),
        "Scores that differ by less than twice their error may well be equal.",
    ]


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


def _verdict(name: str, answer: Answer) -> Iterator[str]:
    yield f"{_title(answer)}: {'FITS' if answer.fits else 'DOES NOT FIT'} with {flags(answer.run)}."
    if answer.fits and (command := launch.command(name, answer.hardware, answer.run)):
        yield f"  Run it with: {command}"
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
