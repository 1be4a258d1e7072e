"""Commands that take nodes out of service, and bring them back."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option, Typer

from hpcdeploy.cli.commands.options import Batch, File, Json, Lab, NoValidate, Wait, Yes
from hpcdeploy.cli.terminal import run
from hpcdeploy.operations.source import Source

app = Typer(
    name="node",
    help="Drain, resume, reboot, update or switch nodes, or see their past.",
    epilog="Example: hpcdeploy node resume cluster.yaml gpu07",
)
_Hosts = Annotated[str, Argument(metavar="SEL", help="Groups, sets or hosts.")]


@app.command(epilog="Example: hpcdeploy node drain cluster.yaml gpu07 --reason 'new fan'")
def drain(
    context: Context,
    file: File,
    hosts: _Hosts,
    reason: Annotated[str | None, Option(metavar="TEXT", help="Why, for the other admins.")] = None,
    at: Annotated[
        str | None,
        Option(
            metavar="TIME",
            help="When a maintenance window begins: 2030-06-01T08:00 (UTC, unless it has an "
            "offset), or 3h from now. Default: now.",
        ),
    ] = None,
    length: Annotated[
        str | None, Option("--for", metavar="TIME", help="How long the window lasts, as 4h.")
    ] = None,
    cancel: Annotated[bool, Option("--cancel", help="Cancel the nodes' windows.")] = False,
    lab: Lab = False,
    as_json: Json = False,
) -> None:
    """Take nodes out of service, now or for a maintenance window. Running jobs go on."""
    from hpcdeploy.cli import show_operating
    from hpcdeploy.operations.nodes import DrainRequest, drain

    request = DrainRequest(Source(file, lab), hosts, reason, at, length, cancel)
    run(context, drain, request, show_operating.drain)


@app.command(epilog="Example: hpcdeploy node resume cluster.yaml gpu07")
def resume(
    context: Context,
    file: File,
    hosts: _Hosts,
    force: Annotated[bool, Option("--force", help="Resume them with no checks.")] = False,
    lab: Lab = False,
    as_json: Json = False,
) -> None:
    """Check nodes that are out of service, and bring back those that pass."""
    from hpcdeploy.cli import show_operating
    from hpcdeploy.operations.nodes import ResumeRequest, resume

    run(context, resume, ResumeRequest(Source(file, lab), hosts, force), show_operating.resume)


@app.command(epilog="Example: hpcdeploy node reboot cluster.yaml h100 --batch 4")
def reboot(
    context: Context,
    file: File,
    hosts: _Hosts,
    yes: Yes = False,
    no_validate: NoValidate = False,
    batch: Batch = None,
    wait: Wait = None,
    lab: Lab = False,
    as_json: Json = False,
) -> None:
    """Reboot hosts a few at a time, each once its jobs have ended."""
    from hpcdeploy.cli import show_operating
    from hpcdeploy.operations.changing import ChangeOptions
    from hpcdeploy.operations.servicing import ServiceRequest, reboot

    options = ChangeOptions(yes, not no_validate, batch, wait)
    run(context, reboot, ServiceRequest(Source(file, lab), hosts, options), show_operating.service)


@app.command(epilog="Example: hpcdeploy node update cluster.yaml h100 --batch 4")
def update(
    context: Context,
    file: File,
    hosts: _Hosts,
    yes: Yes = False,
    no_validate: NoValidate = False,
    batch: Batch = None,
    wait: Wait = None,
    lab: Lab = False,
    as_json: Json = False,
) -> None:
    """Install the system's updates a few hosts at a time, and reboot where that is needed."""
    from hpcdeploy.cli import show_operating
    from hpcdeploy.operations.changing import ChangeOptions
    from hpcdeploy.operations.servicing import ServiceRequest, update

    options = ChangeOptions(yes, not no_validate, batch, wait)
    run(context, update, ServiceRequest(Source(file, lab), hosts, options), show_operating.service)


@app.command(epilog="Example: hpcdeploy node history cluster.yaml gpu07")
def history(
    context: Context,
    file: File,
    hosts: Annotated[str | None, Argument(metavar="[SEL]", help="Default: all.")] = None,
    lab: Lab = False,
    as_json: Json = False,
) -> None:
    """List what failed, when, and what was done about it."""
    from hpcdeploy.cli import show_operating
    from hpcdeploy.operations.nodes import NodeHistoryRequest, history

    run(context, history, NodeHistoryRequest(Source(file, lab), hosts), show_operating.history)


@app.command(epilog="Example: hpcdeploy node power cluster.yaml gpu07 cycle")
def power(
    context: Context,
    file: File,
    hosts: _Hosts,
    action: Annotated[str, Argument(metavar="ACTION", help="on, off, cycle or status.")],
    yes: Yes = False,
    force: Annotated[
        bool, Option("--force", help="Trust a BMC that is not shown to be the host's own.")
    ] = False,
    lab: Lab = False,
    as_json: Json = False,
) -> None:
    """Read or switch the power of hosts through their BMCs, with no shutdown."""
    from hpcdeploy.cli import show_power
    from hpcdeploy.operations.power import PowerRequest, power

    request = PowerRequest(Source(file, lab), hosts, action, yes, force)
    run(context, power, request, show_power.power)


@app.command(epilog="Example: hpcdeploy node evidence cluster.yaml gpu07 -o gpu07.tar.gz")
def evidence(
    context: Context,
    file: File,
    host: Annotated[str, Argument(metavar="HOST", help="It may be dead.")],
    output: Annotated[Path, Option("-o", "--output", metavar="ARCHIVE", help="A new file.")],
    lab: Lab = False,
    as_json: Json = False,
) -> None:
    """Gather what a vendor asks for: serial numbers, logs and the node's history."""
    from hpcdeploy.cli import show_power
    from hpcdeploy.operations.evidence import EvidenceRequest, evidence

    run(context, evidence, EvidenceRequest(Source(file, lab), host, output), show_power.evidence)
