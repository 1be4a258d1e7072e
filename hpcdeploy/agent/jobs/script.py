"""Writes a job's script. It says all that the job does, and runs without `submit`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from hpcdeploy.agent.jobs.entering import activation, inside
from hpcdeploy.agent.jobs.quoting import quoted
from hpcdeploy.agent.jobs.rank_function import rank_function
from hpcdeploy.agent.jobs.request import Placed
from hpcdeploy.agent.jobs.site import JobSite
from hpcdeploy.agent.schedulers.direct import Direct
from hpcdeploy.agent.schedulers.interface import Runner, Shape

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


class Script:
    def __init__(self, site: JobSite, runner: Runner, placed: Placed) -> None:
        self._site, self._runner, self._placed, self._shape = site, runner, placed, placed.shape
        self._family = placed.software.mpi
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
        image = inside(self._site, self._placed, *(["--nv"] if self._shape.gpus else []))
        return f"{activation(self._site, self._placed)} && exec {' '.join([*image, *words])}"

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
        rank = rank_function(self._site, self._runner, self._placed, words)
        sections = ([*head, *before], self._meeting(), rank, [*ending, *after])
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
            lines.append(activation(self._site, self._placed))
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
