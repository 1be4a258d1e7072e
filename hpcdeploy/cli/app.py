"""The commands and their flags. Each hands over to a module that is imported only when it runs."""

import io
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Context, Option

from hpcdeploy import __version__
from hpcdeploy.cli import describe
from hpcdeploy.cli.report import Report
from hpcdeploy.problems import BadInput, Failure, Problem

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
lab_app = typer.Typer(help="Hosts on this machine, to rehearse on. Needs root.")
app.add_typer(lab_app, name="lab")

File = Annotated[Path, Argument(metavar="FILE", help="The cluster file.", readable=False)]
Json = Annotated[bool, Option("--json", help="Print one JSON document.")]
Lab = Annotated[bool, Option("--lab", help="Use the file's lab, never its real hosts.")]
Limit = Annotated[str | None, Option(metavar="SEL", help="Only these groups, sets or hosts.")]
Adopt = Annotated[list[str] | None, Option(metavar="SECTION", help="Replace what was there first, in this section.")]


@app.callback(invoke_without_command=True)
def hpcdeploy(
    context: Context, version: Annotated[bool, Option("--version", help="Print the version.")] = False
) -> None:
    """One file describes a GPU cluster. One command makes the hosts match it and proves that they work."""
    if not context.invoked_subcommand:
        print(f"hpcdeploy {__version__}" if version else context.get_help())


@app.command(epilog="Example: hpcdeploy init && hpcdeploy apply cluster.yaml")
def init(
    context: Context,
    output: Annotated[Path, Option("-o", "--output", metavar="FILE", help="The file to write.")] = Path("cluster.yaml"),
    as_json: Json = False,
) -> None:
    """Write a cluster file for this machine, which needs no root."""
    describe.init(context.obj, output)


@app.command(epilog="Example: hpcdeploy lint cluster.yaml")
def lint(context: Context, file: File, lab: Lab = False, as_json: Json = False) -> None:
    """Check a cluster file. Reaches no host."""
    describe.lint(context.obj, file, lab)


@app.command(epilog="Example: hpcdeploy schema > cluster.schema.json")
def schema(context: Context, as_json: Json = False) -> None:
    """Print the JSON Schema of cluster files."""
    describe.schema(context.obj)


@app.command(epilog="Example: hpcdeploy lock cluster.yaml --check")
def lock(
    context: Context,
    file: File,
    update: Annotated[bool, Option("--update", help="Move every package to its newest version.")] = False,
    check: Annotated[bool, Option("--check", help="Write nothing; exit 1 if a lock is missing or stale.")] = False,
    lab: Lab = False,
    as_json: Json = False,
) -> None:
    """Write the locks that are missing or stale. Reaches no host."""
    from hpcdeploy.cli import build

    build.lock(context.obj, file, lab, update, check)


@app.command(epilog="Example: hpcdeploy render cluster.yaml -o out")
def render(
    context: Context,
    file: File,
    output: Annotated[Path, Option("-o", "--output", metavar="DIR", help="The folder to write.")],
    lab: Lab = False,
    as_json: Json = False,
) -> None:
    """Write an Ansible tree that runs by itself, and the locks. Reaches no host."""
    from hpcdeploy.cli import build

    build.render(context.obj, file, lab, output)


@app.command(epilog="Example: hpcdeploy plan cluster.yaml --exit-code")
def plan(
    context: Context,
    file: File,
    exit_code: Annotated[bool, Option("--exit-code", help="Exit 3 if anything differs.")] = False,
    limit: Limit = None,
    adopt: Adopt = None,
    lab: Lab = False,
    as_json: Json = False,
) -> None:
    """Show what differs on the hosts. Changes nothing."""
    from hpcdeploy.cli import deploy

    deploy.plan(context.obj, file, lab, limit, adopt or [], exit_code)


@app.command(epilog="Example: hpcdeploy apply cluster.yaml --limit 'gpu[01-04]'")
def apply(
    context: Context,
    file: File,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask before removing anything.")] = False,
    limit: Limit = None,
    adopt: Adopt = None,
    no_validate: Annotated[bool, Option("--no-validate", help="Do not run the checks afterwards.")] = False,
    lab: Lab = False,
    as_json: Json = False,
) -> None:
    """Make the hosts match the file, then check that they work."""
    from hpcdeploy.cli import deploy

    deploy.apply(context.obj, file, lab, limit, adopt or [], yes, not no_validate)


@app.command(epilog="Example: hpcdeploy validate cluster.yaml --only net")
def validate(
    context: Context,
    file: File,
    only: Annotated[
        list[str] | None, Option(metavar="GROUP", help="Of host, gpu, nccl, net, mpi, storage, scheduler, env.")
    ] = None,
    user: Annotated[str | None, Option("--as", metavar="USER", help="The user that runs the test jobs.")] = None,
    strict: Annotated[bool, Option("--strict", help="Fail on warnings and skipped checks too.")] = False,
    limit: Limit = None,
    lab: Lab = False,
    as_json: Json = False,
) -> None:
    """Check that the cluster works. Changes no configuration."""
    from hpcdeploy.cli import deploy

    deploy.validate(context.obj, file, lab, limit, only or [], user, strict)


@app.command(epilog="Example: hpcdeploy fit 70B --gpu a100-sxm-80gb --gpu h100-sxm --gpus 4 --latency 30ms")
def fit(
    context: Context,
    model: Annotated[
        str, Argument(metavar="MODEL", help="A config.json, its folder, a hub name, or a size such as 70B.")
    ],
    gpu: Annotated[list[str] | None, Option(metavar="MODEL", help="Repeat it to compare. Default: h100-sxm.")] = None,
    gpus: Annotated[int | None, Option(metavar="N", help="How many GPUs.")] = None,
    gpus_per_host: Annotated[int | None, Option(metavar="N", help="Default: 8.")] = None,
    fabric: Annotated[
        str | None, Option(metavar="SPEED", help="All of a host's adapters together, as 3200Gb/s.")
    ] = None,
    price: Annotated[
        list[float] | None, Option(metavar="COST", help="Of a GPU for an hour; one for each kind.")
    ] = None,
    cluster: Annotated[Path | None, Option(metavar="FILE", help="Take the hardware from this cluster file.")] = None,
    partition: Annotated[str | None, Option(metavar="NAME", help="Default: the file's default partition.")] = None,
    length: Annotated[
        int | None, Option("--context", metavar="TOKENS", help="Default: the model's, up to 4096.")
    ] = None,
    batch: Annotated[
        int | None, Option(metavar="N", help="Sequences at once in each copy of the model. Default: 1.")
    ] = None,
    tp: Annotated[int | None, Option(metavar="N", help="Tensor-parallel ranks.")] = None,
    pp: Annotated[int | None, Option(metavar="N", help="Pipeline stages.")] = None,
    train: Annotated[bool, Option("--train", help="Size for training, not for serving.")] = False,
    zero: Annotated[int | None, Option(metavar="STAGE", help="0 to 3. FSDP: SHARD_GRAD_OP is 2, FULL_SHARD 3.")] = None,
    precision: Annotated[str | None, Option(metavar="KIND", help="mixed (default), fp32 or bf16.")] = None,
    recompute: Annotated[str | None, Option(metavar="WHAT", help="none, attention (default) or full.")] = None,
    offload: Annotated[bool, Option("--offload", help="Keep the optimizer's state in RAM.")] = False,
    weight_bits: Annotated[int | None, Option(metavar="BITS", help="32, 16 (default), 8 or 4.")] = None,
    kv_bits: Annotated[int | None, Option(metavar="BITS", help="The same, for the KV cache.")] = None,
    latency: Annotated[str | None, Option(metavar="TIME", help="The longest wait for a token, as 50ms.")] = None,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw the curve: .png, .svg or .pdf.")] = None,
    measure: Annotated[bool, Option("--measure", help="Run the model on an idle host of the cluster.")] = False,
    env: Annotated[str | None, Option(metavar="NAME", help="The environment to measure in.")] = None,
    text: Annotated[Path | None, Option(metavar="FILE", help="Your own text, to measure perplexity on.")] = None,
    lab: Lab = False,
    as_json: Json = False,
) -> None:
    """Say whether a model fits on GPUs, and how fast it could run."""
    given = {**locals(), "context": length}
    from hpcdeploy.cli import fit

    fit.fit(context.obj, model, fit.Flags(*(given[name] for name in fit.Flags._fields)))


@lab_app.command("up", epilog="Example: hpcdeploy lab up inventories/lab.yaml")
def lab_up(context: Context, file: File, as_json: Json = False) -> None:
    """Start the file's hosts, bare, in namespaces on this machine."""
    from hpcdeploy.cli import lab

    lab.up(context.obj, file)


@lab_app.command("down", epilog="Example: hpcdeploy lab down inventories/lab.yaml")
def lab_down(context: Context, file: File, as_json: Json = False) -> None:
    """End the file's lab, and delete its hosts' disks."""
    from hpcdeploy.cli import lab

    lab.down(context.obj, file)


@lab_app.command("exec", epilog="Example: hpcdeploy lab exec inventories/lab.yaml head1 -- sinfo")
def lab_exec(
    file: File,
    host: Annotated[str, Argument(metavar="HOST", help="A host of the file, or `switch`.")],
    command: Annotated[list[str], Argument(metavar="-- CMD", help="The command and its arguments.")],
) -> None:
    """Run a command as root on a lab host."""
    from hpcdeploy.cli import lab

    lab.execute(file, host, command)


def run(arguments: list[str]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Read here as well, so that even a mistake in the arguments gives a JSON document.
    own = arguments[: arguments.index("--")] if "--" in arguments else arguments
    report = Report("--json" in own)
    try:
        code: Any = app(arguments, prog_name="hpcdeploy", standalone_mode=False, obj=report)
        if code == 130:
            raise KeyboardInterrupt
    except Failure as failure:
        report.add(failure.problems)
        report.fail(failure.exit_code)
    except (KeyboardInterrupt, typer.Abort):
        report.add([Problem("interrupted", "Interrupted.", "Run the command again to finish.")])
        report.fail(130)
    except typer.TyperException as error:
        message = error.format_message() if hasattr(error, "format_message") else str(error)
        report.add([Problem("usage", message, "See `hpcdeploy --help`.")])
        report.fail(BadInput.exit_code)
    except OSError as error:
        message = f"{error.strerror}{f': {error.filename}' if error.filename else ''}."
        report.add([Problem("os", message, "Check the path, its permissions and the free space.")])
    sys.stdout.flush()
    return report.finish()
