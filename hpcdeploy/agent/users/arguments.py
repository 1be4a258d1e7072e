"""Their flags. These are argparse's, because hosts have no Typer."""

from __future__ import annotations

import argparse
from typing import Any, NoReturn

from hpcdeploy.agent.jobs import launchers, metric
from hpcdeploy.agent.jobs.request import Request
from hpcdeploy.agent.jobs.site import usage
from hpcdeploy.agent.jobs.study import parameter
from hpcdeploy.agent.users import inside_job
from hpcdeploy.agent.users.flag_values import JOB_ID, JOB_NAME, NAME, explained, matching, whole
from hpcdeploy.base.durations import parse
from hpcdeploy.base.hostlist import expand
from hpcdeploy.base.wrapping import wrapped

_ONLY_JOBS = (
    "This host has submit, sweep, job and image pull. "
    "The other commands are on the admin's machine."
)
_ABOUT = {
    "submit": (
        "Run a command once for each GPU, or once on each node, with its ranks and rendezvous set."
    ),
    "sweep": "Search hyperparameters with Optuna, on a job array. Run it again to resume.",
    "job": "List your jobs; show, explain, measure, wait for or cancel one.",
}
_JOB_ACTIONS = {
    "list": "List your jobs that wait or run.",
    "status": "Show its state, hosts, time and restarts.",
    "why": "Say why it waits, hangs or died. A running job takes up to 30 s.",
    "stats": "Show its use of GPUs, CPUs and memory, and the time that it lost.",
    "logs": "Print its log.",
    "wait": "Wait until it ends, and exit with its exit code.",
    "cancel": "End it.",
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        if message.startswith("argument COMMAND"):
            raise usage("There is no such command here.", _ONLY_JOBS)
        if message.endswith("required: COMMAND"):
            raise usage("A command is missing.", _ONLY_JOBS)
        if message.endswith("required: ACTION"):
            raise usage("An action is missing.", f"Choose from {', '.join(_JOB_ACTIONS)}.")
        raise usage(f"{message[0].upper()}{message[1:].rstrip('.')}.", f"See `{self.prog} --help`.")


def _job_flags(parser: argparse.ArgumentParser) -> None:
    one, add = parser.add_mutually_exclusive_group(), parser.add_argument
    one.add_argument(
        "--env",
        metavar="NAME",
        type=NAME,
        help="The site's environment to run in. Default: what your shell has.",
    )
    image = matching(".+", "a name or a file")
    one.add_argument(
        "--image",
        metavar="NAME|FILE|URI",
        type=image,
        help="The site's image to run in, a SIF of your own, or docker://...",
    )
    add("--no-https", action="store_true", help="The image's registry speaks plain HTTP.")
    add("--snapshot", action="store_true", help="Run from a copy of your code as it is now.")
    add("--nodes", metavar="N", type=whole(1), default=1, help="How many hosts. Default: 1.")
    add("--gpus", metavar="G", type=whole(0), default=0, help="GPUs on each host, and so ranks.")
    add(
        "--cpus",
        metavar="C",
        type=whole(1),
        help="For each rank. Default: its GPU's share, or the host's.",
    )
    add(
        "--partition",
        metavar="P",
        type=NAME,
        help="Default: the default one, or the first where it fits.",
    )
    add(
        "--hosts",
        metavar="RANGE",
        type=explained(expand),
        default=[],
        help="Use only these, as gpu[01-08].",
    )
    add("--account", metavar="A", type=NAME, help="The account to charge.")
    add("--qos", metavar="Q", type=NAME, help="Slurm's quality of service.")
    add("--time", metavar="T", type=explained(parse), help="The longest run, as 30m or 12:00:00.")
    add(
        "--name",
        metavar="NAME",
        type=JOB_NAME,
        help="Of the job and its log. Default: the script's.",
    )
    add("--mpi", action="store_true", help="Start the ranks as one MPI world.")
    add(
        "--per-node",
        action=argparse.BooleanOptionalAction,
        help="One process on each host, with all its GPUs. The default for torchrun and its like.",
    )
    add("--after", metavar="ID", type=JOB_ID, help="Start only once that job has ended well.")
    add(
        "--bind",
        metavar="SRC[:DEST]",
        action="append",
        default=[],
        help="A further folder for the image.",
    )
    native = matching("-.+", "one line that starts with -")
    add(
        "--directive",
        metavar="TEXT",
        type=native,
        action="append",
        default=[],
        help="As --directive=--mem=64G.",
    )
    add("--dry-run", action="store_true", help="Print the script, and submit nothing.")
    add(
        "command",
        metavar="CMD",
        nargs=argparse.REMAINDER,
        help="After --, the command and its arguments.",
    )


def parser() -> argparse.ArgumentParser:
    top = _Parser(prog="hpcdeploy", description="Run jobs on this cluster.", epilog=_ONLY_JOBS)
    commands = top.add_subparsers(dest="which", metavar="COMMAND", required=True)

    def command(name: str, example: str) -> argparse.ArgumentParser:
        made = commands.add_parser(
            name, help=_ABOUT[name], description=_ABOUT[name], epilog=f"Example: {example}"
        )
        made.add_argument("--json", action="store_true", help="Print one JSON document.")
        made.add_argument("-v", "--verbose", action="store_true", help="Show what is run.")
        return made

    submit = command(
        "submit", "hpcdeploy submit --snapshot --nodes 2 --gpus 8 --wait -- python train.py"
    )
    _job_flags(submit)
    submit.add_argument(
        "--wait", action="store_true", help="Show the log, and exit with the job's exit code."
    )
    submit.add_argument(
        "--requeue",
        action="store_true",
        help="Start it again after its time limit, a preemption, or a fault of its node.",
    )
    submit.add_argument(
        "--grace",
        metavar="T",
        type=explained(parse),
        help="The time to save after SIGUSR1. Default with --requeue: 150s.",
    )
    submit.add_argument(
        "--stall",
        metavar="T",
        type=explained(parse),
        help="End a job that hangs and has been silent this long; with --requeue, restart it.",
    )
    submit.add_argument(
        "--interactive",
        action="store_true",
        help="Give a terminal on a node. CMD is by default bash.",
    )

    example = (
        "hpcdeploy sweep --env torch --trials 12 --param lr=log:1e-4:0.1 -- python "
        "train.py --lr {lr}"
    )
    _job_flags(sweep := command("sweep", example))
    add, forms = (
        sweep.add_argument,
        "NAME=float:LOW:HIGH, or log or int; or NAME=choice:A,B. It fills {NAME} in CMD.",
    )
    add(
        "--param",
        metavar="SPACE",
        type=explained(parameter),
        action="append",
        help=forms,
    )
    add(
        "--trials",
        metavar="N",
        type=whole(1),
        help="In all, with those of earlier runs.",
    )
    add("--grid", action="store_true", help="Try every combination of `choice` and `int` values.")
    seeds = matching(r"\d{1,18}(,\d{1,18})*", "a list of whole numbers, as 1,2,3")
    add(
        "--seeds",
        metavar="A,B",
        type=seeds,
        help="Run each point once with each as {seed}. The mean counts.",
    )
    add("--prune", action="store_true", help="Stop a trial whose values so far are poor.")
    add("--parallel", metavar="N", type=whole(1), default=4, help="Trials at once. Default: 4.")
    add(
        "--metric",
        metavar="NAME",
        default="loss",
        help="The last NAME=VALUE that CMD prints counts. Default: loss.",
    )
    add(
        "--metric-pattern",
        metavar="REGEX",
        type=explained(metric.pattern),
        help="Finds the value in a line, with one group in parentheses around it.",
    )
    add("--maximize", action="store_true", help="More is better.")
    add("--seed", metavar="N", type=whole(0), help="For the sampler.")
    folder = matching(r"[\w./][\w./+@-]*", "a path of letters, digits and . _ + @ - /")
    add(
        "--study",
        metavar="DIR",
        type=folder,
        help="Its folder, on shared storage. Default: NAME.sweep.",
    )

    job = command("job", "hpcdeploy job why 1234")
    job.formatter_class = argparse.RawDescriptionHelpFormatter
    actions = (
        wrapped(about, first=f"  {name:8}", rest=" " * 10) for name, about in _JOB_ACTIONS.items()
    )
    job.description = "\n".join(["What ACTION does with the job:", *actions])
    job.add_argument("action", metavar="ACTION", choices=list(_JOB_ACTIONS), help="See above.")
    job.add_argument(
        "id", metavar="ID", type=JOB_ID, nargs="?", help="The job's id, which `job list` shows."
    )
    job.add_argument(
        "-f", "--follow", action="store_true", help="With `logs`: go on until the job ends."
    )

    inside_job.add_commands(commands)
    return top


def read_image_pull(arguments: list[str]) -> argparse.Namespace:
    """Apart from the others, because the package has a command `image` of its own."""
    pull = _Parser(prog="hpcdeploy image pull", description="Pull an image into a file.")
    if arguments[:1] not in (["pull"], ["-h"], ["--help"]):
        raise usage("There is no such command here.", _ONLY_JOBS)
    add = pull.add_argument
    add("image", metavar="URI", help="It starts with oras:// or docker://.")
    add("-o", "--output", metavar="PATH", default=".", help="A file or a folder.")
    add("--key", metavar="PEM", help="The public key that it must be signed with.")
    add("--no-https", action="store_true", help="The registry speaks plain HTTP.")
    add("--json", action="store_true", help="Print one JSON document.")
    return pull.parse_args(arguments[1:] if arguments[0] == "pull" else arguments)


def read(arguments: list[str]) -> argparse.Namespace:
    # The command is cut off first: argparse would take a second `--` out of it.
    end = arguments.index("--") if "--" in arguments else len(arguments)
    words = arguments[:end]
    if words[:1] == ["job"]:
        # argparse finds no ID after a flag.
        words.sort(key=("-f", "--follow", "--json").__contains__)
    given = parser().parse_args(words)
    if getattr(given, "interactive", False) and end == len(arguments):
        arguments = [*arguments, "--", "bash"]
    if hasattr(given, "command"):
        if given.command or not arguments[end + 1 :] or not arguments[end + 1]:
            raise usage(
                "The command is missing, or has no -- before it.",
                "End the line as in `-- python train.py`.",
            )
        given.command = arguments[end + 1 :]
    return given


def next_words(command: str, typed: list[str], incomplete: str) -> list[str]:
    """For shell completion. With none, the shell offers files."""
    if "--" in typed:
        return []
    (commands,) = (
        action for action in parser()._actions if isinstance(action, argparse._SubParsersAction)
    )
    actions = commands.choices[command]._actions
    if incomplete.startswith("-"):
        return [flag for action in actions for flag in action.option_strings]
    return [] if typed else [choice for action in actions for choice in action.choices or ()]


def request(given: argparse.Namespace) -> Request:
    same = (
        "command",
        "env",
        "image",
        "nodes",
        "gpus",
        "cpus",
        "partition",
        "hosts",
        "account",
        "qos",
        "name",
        "mpi",
    )
    is_launcher = bool(launchers.find(given.command)) and not given.mpi
    return Request(
        **{name: getattr(given, name) for name in same},
        seconds=given.time,
        binds=given.bind,
        directives=given.directive,
        per_node=is_launcher if given.per_node is None else given.per_node,
        after=given.after,
        requeue=getattr(given, "requeue", False),
        grace=getattr(given, "grace", None),
        stall=getattr(given, "stall", None),
        as_given=given.per_node is not None,
    )
