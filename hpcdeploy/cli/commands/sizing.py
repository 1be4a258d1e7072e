"""The command that sizes a model."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option, Typer

from hpcdeploy.cli.commands.options import Json, Lab
from hpcdeploy.cli.terminal import run

app = Typer()


@app.command(
    epilog="Example: hpcdeploy fit 70B --gpu a100-sxm-80gb --gpu h100-sxm --gpus 4 --latency 30ms"
)
def fit(
    context: Context,
    model: Annotated[
        str,
        Argument(
            metavar="MODEL", help="A config.json, its folder, a hub name, or a size such as 70B."
        ),
    ],
    gpu: Annotated[
        list[str] | None, Option(metavar="MODEL", help="Repeat it to compare. Default: h100-sxm.")
    ] = None,
    gpus: Annotated[int | None, Option(metavar="N", help="How many GPUs.")] = None,
    gpus_per_host: Annotated[int | None, Option(metavar="N", help="Default: 8.")] = None,
    fabric: Annotated[
        str | None, Option(metavar="SPEED", help="All of a host's adapters together, as 3200Gb/s.")
    ] = None,
    price: Annotated[
        list[float] | None, Option(metavar="COST", help="Of a GPU for an hour; one for each kind.")
    ] = None,
    cluster: Annotated[
        Path | None, Option(metavar="FILE", help="Take the hardware from this cluster file.")
    ] = None,
    partition: Annotated[
        str | None, Option(metavar="NAME", help="Default: the file's default partition.")
    ] = None,
    length: Annotated[
        int | None, Option("--context", metavar="TOKENS", help="Default: the model's, up to 4096.")
    ] = None,
    batch: Annotated[
        int | None,
        Option(metavar="N", help="Sequences at once in each copy of the model. Default: 1."),
    ] = None,
    tp: Annotated[int | None, Option(metavar="N", help="Tensor-parallel ranks.")] = None,
    pp: Annotated[int | None, Option(metavar="N", help="Pipeline stages.")] = None,
    ep: Annotated[
        int | None, Option(metavar="N", help="GPUs that whole experts are dealt to.")
    ] = None,
    train: Annotated[bool, Option("--train", help="Size for training, not for serving.")] = False,
    zero: Annotated[
        int | None, Option(metavar="STAGE", help="0 to 3. FSDP: SHARD_GRAD_OP is 2, FULL_SHARD 3.")
    ] = None,
    precision: Annotated[
        str | None, Option(metavar="KIND", help="mixed (default), fp32 or bf16.")
    ] = None,
    recompute: Annotated[
        str | None, Option(metavar="WHAT", help="none, attention (default) or full.")
    ] = None,
    offload: Annotated[
        bool, Option("--offload", help="Keep the optimizer's state in RAM.")
    ] = False,
    lora: Annotated[int | None, Option(metavar="RANK", help="Train only LoRA adapters.")] = None,
    qlora: Annotated[int | None, Option(metavar="RANK", help="The same, on 4-bit weights.")] = None,
    weight_bits: Annotated[
        int | None, Option(metavar="BITS", help="32, 16, 8 or 4. Default: as it is stored.")
    ] = None,
    kv_bits: Annotated[
        int | None, Option(metavar="BITS", help="The same, for the KV cache.")
    ] = None,
    latency: Annotated[
        str | None, Option(metavar="TIME", help="The longest wait for a token, as 50ms.")
    ] = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Draw the curve: .png, .svg or .pdf.")
    ] = None,
    measure: Annotated[
        bool, Option("--measure", help="Run the model on an idle host of the cluster.")
    ] = False,
    env: Annotated[
        str | None, Option(metavar="NAME", help="The environment to measure in.")
    ] = None,
    text: Annotated[
        Path | None, Option(metavar="FILE", help="Your own text, to measure perplexity on.")
    ] = None,
    quality: Annotated[
        str | None,
        Option(
            metavar="TASKS", help="Score these lm-eval tasks, or `basics`, at 16, 8 and 4 bits."
        ),
    ] = None,
    lab: Lab = False,
    as_json: Json = False,
) -> None:
    """Say whether a model fits on GPUs, and how fast it could run."""
    given = {**locals(), "context": length}
    from hpcdeploy.cli import show_fit
    from hpcdeploy.operations.fit import FitRequest, fit

    run(context, fit, FitRequest(*(given[name] for name in FitRequest._fields)), show_fit.fit)
