"""Commands for the lab."""

import os
import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option, Typer

from hpcdeploy.base.hostlist import fold
from hpcdeploy.base.outcome import Outcome
from hpcdeploy.base.problems import BadInput, Problem
from hpcdeploy.cli.commands.options import File, Json
from hpcdeploy.cli.terminal import run

app = Typer(
    name="lab",
    help="Hosts on this machine, to rehearse on. Needs root.",
    epilog="Example: hpcdeploy lab up cluster.yaml",
)


@app.command("up", epilog="Example: hpcdeploy lab up inventories/lab.yaml")
def lab_up(
    context: Context,
    file: File,
    vm: Annotated[
        bool,
        Option("--vm", help="Give each host its own kernel, for NFS, iSCSI, RDMA and cgroups."),
    ] = False,
    as_json: Json = False,
) -> None:
    """Start the file's hosts, bare, in namespaces on this machine."""
    from hpcdeploy.operations import lab

    def show(result: lab.LabUpResult) -> None:
        if result.hosts:
            words = [str(file), "--lab"] if result.needs_lab_flag else [str(file)]
            print(f"The lab is up: {fold(result.hosts)}. Next: hpcdeploy apply {shlex.join(words)}")

    run(context, lab.up, lab.LabUpRequest(file, vm), show)


@app.command("down", epilog="Example: hpcdeploy lab down inventories/lab.yaml")
def lab_down(context: Context, file: File, as_json: Json = False) -> None:
    """End the file's lab, and delete its hosts' disks."""
    from hpcdeploy.operations import lab

    def show(result: lab.LabDownResult) -> None:
        if result.ok:
            print("The lab is down." if result.was_up else "No lab of this file was up.")

    run(context, lab.down, file, show)


@app.command("exec", epilog="Example: hpcdeploy lab exec inventories/lab.yaml head1 -- sinfo")
def lab_exec(
    file: File,
    host: Annotated[str, Argument(metavar="HOST", help="A host of the file, or `switch`.")],
    command: Annotated[
        list[str], Argument(metavar="-- CMD", help="The command and its arguments.")
    ],
) -> None:
    """Run a command as root on a lab host."""
    from hpcdeploy.operations import lab

    arguments, environment = lab.exec_command(file, host, command)
    os.execvpe(arguments[0], arguments, environment)


@app.command("fault", epilog="Example: hpcdeploy lab fault cluster.yaml gpu-ecc gpu02")
def lab_fault(
    context: Context,
    file: Annotated[
        Path | None, Argument(metavar="FILE", help="The cluster file.", readable=False)
    ] = None,
    kind: Annotated[str | None, Argument(metavar="KIND", help="See --list.")] = None,
    host: Annotated[str | None, Argument(metavar="HOST", help="A host of the file.")] = None,
    clear: Annotated[bool, Option("--clear", help="Undo the fault.")] = False,
    listing: Annotated[bool, Option("--list", help="List the kinds.")] = False,
    as_json: Json = False,
) -> None:
    """Break a lab host in a named way."""
    from hpcdeploy.lab.faults import KINDS
    from hpcdeploy.operations import lab

    def show(result: Outcome) -> None:
        if result.ok:
            print(
                f"{host}: cleared the fault {kind}."
                if clear
                else f"{host}: {KINDS[str(kind)].does}."
            )

    if listing:
        context.obj.fields["kinds"] = [
            {"kind": name, "does": own.does} for name, own in KINDS.items()
        ]
        context.obj.print("\n".join(f"{name:12} {own.does}" for name, own in KINDS.items()))
    elif file and kind and host:
        run(context, lab.fault, lab.LabFaultRequest(file, kind, host, clear), show)
    else:
        raise BadInput(Problem("usage", "It needs FILE, KIND and HOST.", "--list shows the kinds."))
