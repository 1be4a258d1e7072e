"""Has every host of a running job look at its ranks, and judges what they saw."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hpcdeploy.agent.schedulers.interface import Cause
from hpcdeploy.agent.watch import channel, control, hangs, looking
from hpcdeploy.agent.watch.hangs import Seen
from hpcdeploy.base.hostlist import brief

# For the step to start, and for the last stacks to be read.
_SPARE_SECONDS = 17


class Diagnosis(NamedTuple):
    cause: Cause
    ranks: list[Seen]
    # Whether no host could be looked at.
    is_blind: bool = False


def _look(program: str, job: str, hosts: Sequence[str]) -> dict[str, list[Seen]]:
    found: dict[str, list[Seen]] = {}
    deadline = time.monotonic() + looking.SECONDS + _SPARE_SECONDS
    with control.step_on_each_host(job, len(hosts), [program, "watch-look"]) as step:
        assert step.stdout
        receiver = channel.Receiver(step.stdout)
        while not receiver.closed and time.monotonic() < deadline:
            for host, message in receiver.receive(1):
                found[host] = [Seen(**row) for row in message["ranks"]]
        if not receiver.closed:
            step.kill()
    return found


def _once(
    program: str, job: str, hosts: Sequence[str], silent: Callable[[], float], stall: int | None
) -> Diagnosis:
    found = _look(program, job, hosts)
    ranks = [seen for own in found.values() for seen in own]
    if mute := [host for host in hosts if host not in found]:
        remedy = f"Its ranks on {brief(mute)} could not be looked at, so it may hang."
        return Diagnosis(Cause("running", "", remedy), ranks, is_blind=not found)
    return Diagnosis(hangs.judge(ranks, hosts, silent(), stall), ranks)


def diagnose(
    program: str, job: str, hosts: Sequence[str], silent: Callable[[], float], stall: int | None
) -> Diagnosis:
    """A hang or a slow rank is named only if a second look finds the same."""
    first = _once(program, job, hosts, silent, stall)
    if first.cause.cause == "running":
        return first
    second = _once(program, job, hosts, silent, stall)
    one, other = first.cause, second.cause
    is_same = (one.cause, one.rank) == (other.cause, other.rank) and (
        one.cause != "hang" or one.where == other.where
    )
    if is_same or other.cause == "running":
        return second
    return Diagnosis(Cause("running", "", ""), second.ranks)
