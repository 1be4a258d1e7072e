"""Writes a job's script. It says all that the job does, and runs without `submit`."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from dataclasses import replace

from hpcdeploy.agent.jobs import launchers, own_environment
from hpcdeploy.agent.jobs.request import Placed
from hpcdeploy.agent.jobs.site import GROUP_VARIABLES, JobSite
from hpcdeploy.agent.schedulers.direct import Direct
from hpcdeploy.agent.schedulers.interface import Runner, Shape

# What srun and mpiexec call a rank, and its place on its host.
_RANKS = {
    "srun": ("SLURM_PROCID", "SLURM_LOCALID"),
    "openmpi": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    "mpich": ("PMI_RANK", "MPI_LOCALRANKID"),
}
# The rest of torchrun's variables. Lightning goes by RANK only if TORCHELASTIC_RUN_ID is set.
_AS_TORCHRUN = """\
export NODE_RANK=$((RANK / LOCAL_WORLD_SIZE)) GROUP_WORLD_SIZE=$((WORLD_SIZE / LOCAL_WORLD_SIZE))
export GROUP_RANK=$NODE_RANK ROLE_NAME=default ROLE_RANK=$RANK ROLE_WORLD_SIZE=$WORLD_SIZE
export TORCHELASTIC_RUN_ID=$MASTER_PORT TORCHELASTIC_RESTART_COUNT=0 TORCHELASTIC_MAX_RESTARTS=0"""
_ALONE = """\
# One process runs as it would by hand. With these, many programs would start NCCL.
unset RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE NODE_RANK MASTER_ADDR MASTER_PORT TF_CONFIG
unset GROUP_RANK GROUP_WORLD_SIZE ROLE_NAME ROLE_RANK ROLE_WORLD_SIZE "${!TORCHELASTIC_@}\""""
# With --per-node, a program that is not known may start it.
_UNSEEN = launchers.Launcher("torchrun", None)
# Below the prefix, a folder with a sitecustomize.py.
TRACEABLE = "libexec/python"
# NCCL lets a variable win over its files, so what the user or the site wrote there is passed on.
_OWN_NCCL_INTERFACE = """\
nccl_link=$(sed -sn '/^# BEGIN hpcdeploy/,/^# END hpcdeploy/d; s/^NCCL_SOCKET_IFNAME=//p' \\
  "${NCCL_CONF_FILE:-$HOME/.nccl.conf}" /etc/nccl.conf 2>/dev/null | awk 'NR == 1' | tr -d '\\r')"""
_NEEDS_PMIX = """\
if [ -z "$SLURM_MPI_TYPE" ] && ! srun --mpi=list 2>&1 | grep -q pmix; then
  SLURM_MPI_TYPE=none
  [ "${SLURM_NTASKS:-1}" = 1 ] || {
    echo 'This Slurm has no PMIx, so srun cannot start Open MPI. Use MPICH, or set SLURM_MPI_TYPE=none if the program needs no MPI.' >&2
    exit 1
  }
fi"""
_SLURM_TASK = """\
# srun puts any signal before any exit code, so the ranks that are then stopped exit with 1.
# A rank that fails at once gives the others time to get as far as their traps.
task() {
  local rank_code=1 ended
  # In a cgroup, Slurm signals only this shell. Otherwise it signals the rank too.
  trap '! grep -qs /step_ /proc/self/cgroup || kill $!; wait $!; exit "$rank_code"' TERM
  (trap - INT QUIT; rank) <&0 &
  wait $!
  ended=$?
  # Slurm signals one process after another, so this shell's SIGTERM may be yet to come.
  if ((ended == 143)); then sleep 1; fi
  rank_code=$ended
  if ((rank_code)); then
    echo "hpcdeploy: rank $SLURM_PROCID on $SLURMD_NODENAME ended with exit code $rank_code." >&2
  fi
  if ((rank_code && WORLD_SIZE > 1 && SECONDS < 4)); then sleep 3; fi
  exit "$rank_code"
}"""


def quoted(word: str) -> str:
    """Always on one line, in printable text: Grid Engine reads `#$` on any line, and sbatch refuses
    a CRLF.
    """
    if word.isprintable():
        return shlex.quote(word)
    escaped = (c if c.isprintable() and c not in "\\'" else _escape(c) for c in word)
    return f"$'{''.join(escaped)}'"


def _escape(character: str) -> str:
    named = {"\n": "\\n", "\t": "\\t", "\\": "\\\\", "'": "\\'"}
    return named.get(character) or "".join(f"\\x{byte:02x}" for byte in os.fsencode(character))


class Script:
    def __init__(self, site: JobSite, runner: Runner, placed: Placed) -> None:
        self._site, self._runner, self._placed, self._shape = site, runner, placed, placed.shape
        self._family = next(
            (mpi for mpi in ("openmpi", "mpich") if mpi in (placed.software.packages or ())), None
        )
        self._by_mpiexec = placed.request.mpi and not runner.starts_ranks
        self._for_tensorflow = placed.software.may_have("tensorflow")

    def of_job(self) -> str:
        *before, start = self.launch()
        if self._runner.starts_ranks:
            start = " ".join([*self._watcher(), start])
        if self._placed.snapshot:
            before.append(
                "# Your data is linked into the snapshot, and results are moved out of it."
            )
            first = "exec " if start.startswith("exec ") else ""
            start = first + self.in_snapshot(start.removeprefix("exec "))
        return self.around([quoted(word) for word in self.command], [*before, start])

    @property
    def command(self) -> list[str]:
        snapshot = self._placed.snapshot
        words = self._placed.request.command
        return [snapshot.argument(word) if snapshot else word for word in words]

    def in_snapshot(self, start: str) -> str:
        if not (snapshot := self._placed.snapshot):
            return start
        shared = " --shared" if self._shape.array else ""
        folder = quoted(str(snapshot.folder))
        return f"bash {self._site.program} in-snapshot --folder {folder}{shared} -- {start}"

    def _entering_snapshot(self) -> list[str]:
        if not (snapshot := self._placed.snapshot):
            return []
        here = snapshot.code / os.path.relpath(os.getcwd(), snapshot.project)
        lines = [f"cd {quoted(str(here))}"]
        python = self._placed.python
        given = os.environ.get("PYTHONPATH", "").split(":")
        folders = [*given, *(python.import_folders() if python else ())]
        copies = [copy for folder in folders if (copy := snapshot.counterpart(folder)) != folder]
        if copies:
            first = quoted(":".join(dict.fromkeys(copies)))
            lines.append(f"export PYTHONPATH={first}${{PYTHONPATH:+:$PYTHONPATH}}")
        # They would install the copy into the user's environment, in place of the project.
        if project := own_environment.project_folder("pyproject.toml"):
            lines.append(f"export UV_PROJECT=${{UV_PROJECT:-{quoted(str(project))}}}")
        if own_environment.project_folder(".pixi/envs"):
            lines.append("export PIXI_FROZEN=true PIXI_NO_INSTALL=true")
        return lines

    def _watcher(self) -> list[str]:
        # sh would drop the functions that the user has exported.
        words = ["exec", "bash", self._site.program, "watch"]
        if self._shape.grace:
            words.append(f"--grace {self._shape.grace}")
        if self._shape.requeue:
            words.append("--requeue")
        if self._placed.request.stall:
            words.append(f"--stall {self._placed.request.stall}")
        if self._placed.request.forbids_launcher:
            words.append("--no-launcher")
        return [*words, "--"]

    def of_terminal(self) -> str:
        """Runs the command in the environment, with no ranks."""
        words = [quoted(word) for word in self._placed.request.command]
        inside = self.inside(*(["--nv"] if self._shape.gpus else []))
        return f"{self.activation()} && exec {' '.join([*inside, *words])}"

    def around(self, words: Sequence[str], ending: Sequence[str]) -> str:
        """`words` is the command, quoted for bash, and `ending` starts it."""
        head = ["#!/bin/bash", *self._runner.directives(self._shape)]
        head += [
            f"# Written by hpcdeploy for {self._site.cluster}. "
            f"Start it with: {self._runner.submitter} FILE"
        ]
        head.append("set -eo pipefail")
        if self._shape.after and isinstance(self._runner, Direct):
            head.append(f"{self._site.program} job wait {self._shape.after}")
        if self._shape.grace:
            head.append("trap '' USR1")
        before, after = self._runner.before_and_after(self._shape, self._site.cluster)
        sections = ([*head, *before], self._meeting(), self._rank(words), [*ending, *after])
        return "\n\n".join("\n".join(lines) for lines in sections) + "\n"

    def _meeting(self) -> list[str]:
        shape = self._shape
        # Below the ports that Linux hands out by itself, with room for one for each rank of a host.
        port = f"$((20000 + {self._runner.number} % 600 * 20))"
        lines = [
            "# The ranks meet on the first host.",
            *self._runner.find_hosts(self._by_address()),
        ]
        lines.append(
            f"export MASTER_ADDR=${{hosts[0]}} MASTER_PORT={port} "
            f"WORLD_SIZE={shape.nodes * shape.ranks}"
        )
        if self._for_tensorflow:
            lines += [
                "export TF_WORKERS=",
                f'for host in "${{hosts[@]}}"; do for n in {{1..{shape.ranks}}}; do',
                '  TF_WORKERS+="${TF_WORKERS:+, }\\"$host:$((MASTER_PORT + n))\\""',
                "done; done",
            ]
        return lines

    def _by_address(self) -> Shape:
        return replace(
            self._shape,
            hosts=tuple(self._site.addresses.get(host, host) for host in self._shape.hosts),
        )

    def activation(self) -> str:
        software = self._placed.software
        version, venv, image_file = self._placed.pinned
        if software.is_own:
            return self._own_activation()
        if software.name.startswith("/") or software.is_remote:
            image = quoted(image_file or software.name)
            return f"{self._with_apptainer()}; export HPCDEPLOY_IMAGE={image}"
        plain = f"{self._site.prefix}/activate/{'image/' if software.image else ''}{software.name}"
        if image_file:
            return f"source {plain}; export HPCDEPLOY_IMAGE={quoted(image_file)}"
        if not version:
            return f"source {plain}"
        # A host of another architecture has other versions.
        other = f"hpcdeploy: $HOSTNAME lacks {software.name}-{version}, and uses its current one."
        line = (
            f"if [ -e {plain}-{version} ]; then source {plain}-{version}; "
            f'else echo "{other}" >&2; source {plain}; fi'
        )
        if venv:
            line += f'; export VIRTUAL_ENV={quoted(venv)}; export PATH="$VIRTUAL_ENV/bin:$PATH"'
        return line

    def _own_activation(self) -> str:
        """A scheduler passes the user's variables on, but a login shell on the way resets PATH."""
        chosen = own_environment.variables()
        if snapshot := self._placed.snapshot:
            folders = chosen.get("PATH", os.defpath).split(":")
            chosen["PATH"] = ":".join(map(snapshot.counterpart, folders))
        words = [f"{name}={quoted(value)}" for name, value in chosen.items()]
        return " ".join(["export", *(words or ["PATH"])])

    def _with_apptainer(self) -> str:
        if self._site.apptainer_hosts:
            return f"source {self._site.prefix}/activate/apptainer"
        binds = [
            f'[ ! -d {path} ] || export APPTAINER_BIND="${{APPTAINER_BIND:+$APPTAINER_BIND,}}{path}"'
            for path in self._site.shared
        ]
        return "; ".join([self._own_activation(), *binds])

    def inside(self, *options: str) -> list[str]:
        """What goes before a command to run it in the image, if there is one."""
        if not self._placed.software.image:
            return []
        folders = list(self._placed.request.binds)
        if (snapshot := self._placed.snapshot) and not self._site.shares(str(snapshot.project)):
            folders.append(str(snapshot.project))
        binds = [word for folder in folders for word in ("--bind", quoted(folder))]
        return ["apptainer", "--quiet", "exec", "--no-eval", *options, *binds, '"$HPCDEPLOY_IMAGE"']

    def _rank(self, words: Sequence[str]) -> list[str]:
        site, shape, lines = self._site, self._shape, ["set -e"]
        if site.group_variables and not self._runner.starts_ranks:
            lines.append(f"[ ! -e {GROUP_VARIABLES} ] || source {GROUP_VARIABLES}")
        lines += [self.activation(), *self._entering_snapshot()]
        starter = "srun" if self._runner.starts_ranks else self._by_mpiexec and self._family
        if numbers := _RANKS.get(starter or ""):
            lines.append(f"export RANK=${numbers[0]} LOCAL_RANK=${numbers[1]}")
        threads = shape.cpus or ("$(nproc)" if isinstance(self._runner, Direct) else 1)
        command = self._placed.request.command
        launcher = launchers.find(command) if shape.per_node else None
        if launcher and shape.cpus:
            threads = max(shape.cpus // (shape.gpus or 1), 1)
        lines.append(
            f"export LOCAL_WORLD_SIZE={shape.ranks} OMP_NUM_THREADS=${{OMP_NUM_THREADS:-{threads}}}"
        )
        lines += _AS_TORCHRUN.splitlines()
        if shape.gpus:
            lines.append("export CUDA_DEVICE_ORDER=${CUDA_DEVICE_ORDER:-PCI_BUS_ID}")
        elif self._runner.starts_ranks:
            # A directive may have asked for some.
            lines.append('[ -n "$SLURM_JOB_GPUS$SLURM_STEP_GPUS" ] || export CUDA_VISIBLE_DEVICES=')
        else:
            lines.append("export CUDA_VISIBLE_DEVICES=")
        if self._runner.starts_ranks:
            lines += self._for_watching()
        if self._for_tensorflow:
            config = """'{"cluster": {"worker": ['$TF_WORKERS']}, "task": {"type": "worker", "index": '$RANK'}}'"""
            lines.append(f"export TF_CONFIG={config}; unset TF_WORKERS")
        lines += self._interfaces()
        if launcher:
            first, flags = launchers.rendezvous(launcher, command, shape.nodes, shape.gpus)
            lines += first
            if flags:
                words = [*words[: launcher.position], *flags, *words[launcher.position :]]
        elif shape.per_node:
            lines += launchers.rendezvous(_UNSEEN, command, shape.nodes, shape.gpus)[0]
        elif shape.nodes * shape.ranks == 1 and not self._placed.request.mpi:
            lines += _ALONE.splitlines()
        lines.append(" ".join(["exec", *self.inside(*(["--nv"] if shape.gpus else [])), *words]))
        once = "once for each GPU" if shape.gpus and not shape.per_node else "once on each host"
        return [f"# This runs {once}.", "rank() {", *(f"  {line}" for line in lines), "}"]

    def _for_watching(self) -> list[str]:
        lines = ["export PYTHONUNBUFFERED=${PYTHONUNBUFFERED-1}"]
        # In an image, the user's rights over its namespace suffice.
        if not self._placed.software.image:
            folder = f"{self._site.prefix}/{TRACEABLE}"
            lines += [
                "# Under Yama, a rank has to allow that its stack is read.",
                "! grep -qsx 1 /proc/sys/kernel/yama/ptrace_scope || "
                f"export PYTHONPATH={folder}${{PYTHONPATH:+:$PYTHONPATH}}",
            ]
        return lines

    def _interfaces(self) -> list[str]:
        if not (subnet := self._placed.subnet):
            return []
        lines = [
            "# Traffic keeps to the cluster's network, unless you or the site chose another.",
            f"cluster_link=$(PATH=$PATH:/usr/sbin ip -o address show to {subnet} | awk 'NR == 1 "
            f"{{print $2}}')",
            *_OWN_NCCL_INTERFACE.splitlines(),
            'if [ -n "$cluster_link" ]; then',
            # After a first =, NCCL takes the name as whole and not as a prefix.
            '  export NCCL_SOCKET_IFNAME="${NCCL_SOCKET_IFNAME:-${nccl_link:-=$cluster_link}}"',
            '  export GLOO_SOCKET_IFNAME="${GLOO_SOCKET_IFNAME:-$cluster_link}"',
        ]
        if self._placed.software.may_have("openmpi"):
            include = "OMPI_MCA_btl_tcp_if_include"
            lines.append(
                f'  [ -n "$OMPI_MCA_btl_tcp_if_exclude${include}" ] || export '
                f"{include}=$cluster_link"
            )
        if self._placed.software.may_have("mpich"):
            lines.append('  export FI_TCP_IFACE="${FI_TCP_IFACE:-$cluster_link}"')
        return [*lines, "fi"]

    def launch(self, *passed: str) -> list[str]:
        """The last line starts the ranks. `passed` are further variables that they need."""
        site, shape, lines = (
            self._site,
            self._shape,
            ["# One failed rank ends the job, which takes its exit code."],
        )
        if self._runner.starts_ranks:
            each = 'bash -c "$(declare -f rank task); task"'
            if shape.grace:
                # `scancel --signal=USR1` must not end a program that has no handler for it.
                each = each.replace("; task", "; trap '' USR1; task")
            start = " ".join(["srun", *self._srun_options(), each])
            if self._uses_mpi and self._family != "mpich":
                lines = [*_NEEDS_PMIX.splitlines(), *lines]
            return [*lines, *_SLURM_TASK.splitlines(), *start.splitlines()]
        words = [
            site.program,
            "launch",
            "--by",
            self._runner.remote_shell,
            "--hosts",
            '"${hosts[*]}"',
        ]
        if shape.gpus:
            words.append(f"--gpus {shape.gpus}")
        if shape.per_node:
            words.append("--per-node")
        if self._placed.request.forbids_launcher:
            words.append("--no-launcher")
        if shape.cpus:
            words.append(f"--cpus {shape.cpus}")
        if self._by_mpiexec:
            lines.append(self.activation())
            words.append(f"--mpi {self._family}")
        if shape.seconds and isinstance(self._runner, Direct):
            words.insert(0, f"timeout --foreground {shape.seconds}")
        # PBS gives a task on another host only the variables that the job started with.
        names = [
            "MASTER_ADDR",
            "MASTER_PORT",
            "WORLD_SIZE",
            *(["TF_WORKERS"] if self._for_tensorflow else []),
            *passed,
        ]
        variables = "" if self._runner.passes_variables else f"declare -p {' '.join(names)}; "
        return [*lines, f'{" ".join(words)} -- bash -c "$({variables}declare -f rank); rank"']

    @property
    def _uses_mpi(self) -> bool:
        # Someone else's Slurm may lack the plugin, and would then fail a job that has no use for
        # it.
        return bool(self._placed.request.mpi or (self._family and self._site.managed))

    def _srun_options(self) -> list[str]:
        shape, options = self._shape, ["--kill-on-bad-exit"]
        # From 22.05 to 23.02, srun does not take the number of CPUs from the job.
        options += (
            ["--overcommit"]
            if shape.crowded
            else [f"--cpus-per-task={shape.cpus or 1}", "--cpu-bind=threads"]
        )
        if self._uses_mpi:
            options.append(
                f"--mpi=${{SLURM_MPI_TYPE:-{'pmi2' if self._family == 'mpich' else 'pmix'}}}"
            )
        return options
