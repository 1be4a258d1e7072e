"""Commands for the lab."""

from typing import Annotated

from typer import Argument, Context, Option, Typer

from hpcdeploy.cli.commands.options import File, Json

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
    from hpcdeploy.cli import lab

    lab.up(context.obj, file, vm)


@app.command("down", epilog="Example: hpcdeploy lab down inventories/lab.yaml")
def lab_down(context: Context, file: File, as_json: Json = False) -> None:
    """End the file's lab, and delete its hosts' disks."""
    from hpcdeploy.cli import lab

    lab.down(context.obj, file)


@app.command("exec", epilog="Example: hpcdeploy lab exec inventories/lab.yaml head1 -- sinfo")
def lab_exec(
    file: File,
    host: Annotated[str, Argument(metavar="HOST", help="A host of the file, or `switch`.")],
    command: Annotated[
        list[str], Argument(metavar="-- CMD", help="The command and its arguments.")
    ],
) -> None:
    """Run a command as root on a lab host."""
    from hpcdeploy.cli import lab

    lab.execute(file, host, command)
