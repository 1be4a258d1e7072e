"""Draws the roofline curves."""

from pathlib import Path

from hpcdeploy.base.problems import BadInput, Problem
from hpcdeploy.sizing.answer import Answer


def check_plot(path: Path) -> None:
    """Before any long work."""
    from importlib.util import find_spec

    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise BadInput(
            Problem(
                "usage",
                f"{path} has no picture's ending.",
                "Use .png, .svg or .pdf.",
                path="--plot",
            )
        )
    if not find_spec("matplotlib"):
        raise BadInput(
            Problem(
                "usage", "Plots need matplotlib.", "Run `pip install matplotlib`.", path="--plot"
            )
        )


def plot(
    path: Path, title: str, answers: list[Answer], latency: float | None, measured: dict[int, float]
) -> None:
    """`measured` has the seconds a token for each batch size."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.2), layout="constrained")
    figure.suptitle(title, parse_math=False)
    rate, time = figure.subplots(1, 2, sharex=True)
    for index, answer in enumerate(answers):
        points, label = answer.curve or [], f"{answer.hardware.gpus} x {answer.hardware.gpu.name}"
        for part, style, name in ((points, ":", None), ([p for p in points if p.fits], "-", label)):
            batches = [p.batch for p in part]
            rate.plot(
                batches, [p.tokens_per_second for p in part], style, color=f"C{index}", label=name
            )
            time.plot(batches, [p.seconds_per_token * 1000 for p in part], style, color=f"C{index}")
    if measured:
        rate.plot(
            list(measured),
            [batch / seconds for batch, seconds in measured.items()],
            "ko",
            label="measured",
        )
        time.plot(list(measured), [seconds * 1000 for seconds in measured.values()], "ko")
    if latency:
        time.axhline(latency * 1000, color="grey", linestyle="--")
    for axes, label in ((rate, "tokens/s, upper bound"), (time, "ms a token, lower bound")):
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:.0f}")
        axes.set(xlabel="batch (dotted: does not fit)", ylabel=label, ylim=(0, None))
        axes.grid(alpha=0.3)
    rate.legend()
    figure.savefig(path, dpi=130)
