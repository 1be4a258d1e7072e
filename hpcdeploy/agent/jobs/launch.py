"""Starts a job's ranks on its hosts, as srun does for Slurm.

Each host gets its order as JSON on standard input, where no shell reads it and no other user sees
its variables. When that input ends, the host ends its ranks.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import resource
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial

from hpcdeploy.agent.jobs.ranks import GRACE, Order, await_all, await_first_failure, exit_code, run
from hpcdeploy.agent.schedulers.long_values import unpacked
from hpcdeploy.agent.schedulers.pbs import program

# The key that `apply` gives users of a cluster that has no scheduler, from their homes.
KEY = ".ssh/id_hpcdeploy"
_OF_THIS_HOST = re.compile(
    r"_|HOST(NAME)?|PWD|OLDPWD|SHLVL|TMP(DIR)?|DISPLAY|CUDA_VISIBLE_DEVICES|XDG_(RUNTIME_DIR|SESSION_.*)|(SSH|DBUS|PBS|SGE)_.*"
)


def _ssh() -> list[str]:
    options = [
        "BatchMode=yes",
        "StrictHostKeyChecking=accept-new",
        "LogLevel=ERROR",
        "ServerAliveInterval=30",
    ]
    key = os.path.expanduser(f"~/{KEY}")
    return [
        "ssh",
        "-x",
        *(f"-o{option}" for option in options),
        *(["-i", key] if os.path.exists(key) else []),
    ]


def _passed(variables: Mapping[str, str] = os.environ) -> dict[str, str]:
    return {name: value for name, value in variables.items() if not _OF_THIS_HOST.fullmatch(name)}


def restore_variables() -> None:
    """Gives this process the user's variables that came in chunks."""
    os.environ.update(_passed(unpacked()))


def _is_here(host: str) -> bool:
    return host == "localhost" or host.partition(".")[0] == os.uname().nodename.partition(".")[0]


def launch(
    own: str,
    way: str,
    hosts: Sequence[str],
    gpus: int,
    cpus: int | None,
    command: Sequence[str],
    per_node: bool = False,
    no_launcher: bool = False,
) -> int:
    """`own` is this program's path, which is the same on every host."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    agents = []
    for position, host in enumerate(hosts):
        first_rank = position * (1 if per_node else gpus or 1)
        order = Order(
            command, os.getcwd(), _passed(), first_rank, gpus, cpus, per_node, no_launcher
        )
        # A scheduler runs the script on the job's first host.
        if _is_here(host) or (way != "ssh" and not position):
            words = [own, "ranks"]
        elif way == "tm":
            # It passes on no input, and runs no shell. PBS ends its tasks with the job.
            words = [
                program("pbs_tmrsh"),
                host,
                own,
                "ranks",
                json.dumps({**asdict(order), "variables": {}}),
            ]
        else:
            words = [*(_ssh() if way == "ssh" else ["qrsh", "-inherit"]), host, own, "ranks"]
        # In a group of its own, which a signal to the job passes by. It then ends its ranks in
        # order.
        agents.append(
            agent := subprocess.Popen(words, stdin=subprocess.PIPE, preexec_fn=os.setpgrp)
        )
        assert agent.stdin
        with contextlib.suppress(BrokenPipeError):
            agent.stdin.write(json.dumps(asdict(order)).encode() + b"\n")
            agent.stdin.flush()
    signalled = await_first_failure(agents)
    for agent in agents:
        with contextlib.suppress(BrokenPipeError):
            assert agent.stdin
            agent.stdin.close()
    await_all(agents[:1] if way == "tm" else agents, GRACE + 5)
    codes = [exit_code(agent.poll() or 0) for agent in agents]
    for agent in agents:
        agent.kill()
    return signalled or max(codes)


def take_order(given: str | None) -> int:
    if given:
        return run(Order(**json.loads(given)), None)
    if not (line := sys.stdin.buffer.readline()).endswith(b"\n"):
        return 1
    return run(Order(**json.loads(line)), partial(os.read, 0, 1))


def mpiexec(family: str, way: str, hosts: Sequence[str], gpus: int) -> list[str]:
    """The start of a command, for the MPI on the PATH."""
    ranks = gpus or 1
    if family == "mpich":
        words = [
            "mpiexec",
            "-hosts",
            ",".join(hosts),
            "-ppn",
            str(ranks),
            "-n",
            str(ranks * len(hosts)),
        ]
        if way == "ssh":
            os.environ.setdefault("HYDRA_LAUNCHER_EXTRA_ARGS", " ".join(_ssh()[1:]))
        words += ["-launcher", "ssh" if way == "ssh" else "sge"]
        return [*words, "-genvlist", ",".join(filter(str.isidentifier, _passed()))]
    # The scheduler's count of slots is one a host. Binding would put the ranks of two jobs on the
    # same cores.
    words = [
        "mpiexec",
        "--host",
        ",".join(hosts),
        "-n",
        str(ranks * len(hosts)),
        "--bind-to",
        "none",
    ]
    words += [
        "--map-by",
        f"ppr:{ranks}:node:oversubscribe",
        "--prtemca",
        "plm_ssh_no_tree_spawn",
        "1",
    ]
    if way == "ssh":
        words += ["--prtemca", "plm_ssh_agent", " ".join(_ssh())]
    return [
        *words,
        *(word for name in filter(str.isidentifier, _passed()) for word in ("-x", name)),
    ]
