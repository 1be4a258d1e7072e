"""run: a command on many hosts, with equal output folded."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field

from hpcdeploy.agent.probe.command import Run
from hpcdeploy.base import effects
from hpcdeploy.base.outcome import Outcome
from hpcdeploy.base.problems import BadInput, Problem
from hpcdeploy.operations.audit import Audit
from hpcdeploy.operations.listener import Listener
from hpcdeploy.operations.selection import duration, selected_hosts
from hpcdeploy.operations.source import Source
from hpcdeploy.remote.ask import Unknown, ask, unreachable_problems

_TIME_LIMIT = 600
_LONGEST = 7 * 86400
# Of each host's output, from its end.
_MAX_BYTES = 2**20


@dataclass(frozen=True)
class RunRequest:
    source: Source
    # A single word is a line for the shell.
    command: Sequence[str]
    limit: str | None = None
    time_limit: str | None = None


@dataclass(frozen=True)
class HostOutput:
    hosts: list[str]
    # None if the command did not end.
    exit_code: int | None
    output: str


@dataclass
class RunResult(Outcome):
    outputs: list[HostOutput] = field(default_factory=list)
    unreachable: list[str] = field(default_factory=list)


def run(request: RunRequest, listener: Listener) -> RunResult:
    result = RunResult()
    with result.catching(), Audit(result) as audit:
        cluster = request.source.load(result, listener)
        hosts = selected_hosts(cluster, request.limit)
        if not any(request.command):
            raise BadInput(Problem("usage", "There is no command.", "Give one after `--`."))
        line = request.command[0] if len(request.command) == 1 else shlex.join(request.command)
        wrapper = f'sh -c "$0" 2>&1 | tail -c {_MAX_BYTES}'
        seconds = min(duration("--time-limit", request.time_limit, _TIME_LIMIT), _LONGEST)
        question = Run(shlex.join(["exec", "bash", "-o", "pipefail", "-c", wrapper, line]), seconds)
        audit.begin(cluster, "run", (host.name for host in hosts), line)
        effects.changing()
        asked = ask(cluster, {host.name: [question] for host in hosts})
        alike: dict[tuple[int | None, str], list[str]] = {}
        for name, answers in asked.answers.items():
            try:
                alike.setdefault((answers[question].code, answers[question].out), []).append(name)
            except Unknown as error:
                alike.setdefault((None, f"{error}\n"), []).append(name)
        # The odd ones come last, where they stay on the screen.
        ordered = sorted(alike.items(), key=lambda item: -len(item[1]))
        result.outputs = [HostOutput(names, code, text) for (code, text), names in ordered]
        result.unreachable = list(asked.unreachable)
        result.add(unreachable_problems(cluster, asked.unreachable))
        if any(output.exit_code != 0 for output in result.outputs):
            result.fail(1)
    return result
