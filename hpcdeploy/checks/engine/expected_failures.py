"""On a node that is known to be out, a failure that is no surprise is only a warning."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from hpcdeploy.agent.healing.questions import Overview
from hpcdeploy.agent.health.result import Result
from hpcdeploy.agent.schedulers.slurm_reservations import open_at
from hpcdeploy.checks.engine.registry import all_checks

_ANY = "*"
# Slurm starts no test job that could last into a maintenance window.
_JOB_SECONDS = 300


def by_host(overview: Overview, may_be_silent: Collection[str]) -> dict[str, list[str]]:
    """The ids of the checks that may fail."""
    soon = open_at(overview.windows, overview.now + _JOB_SECONDS)
    expected = {name: ["scheduler.job"] for name in soon}
    # A fault shows in these too. The node does not run them, so its record never gets them.
    wider = [
        one.id for one in all_checks().values() if not one.on_node and one.id != "host.reachable"
    ]
    for name, record in overview.records.items():
        own = ["host.reachable"] if name in may_be_silent else []
        if record.window and own:
            own = [_ANY]
        elif record.is_taken_out:
            own += ["scheduler.nodes", "scheduler.partitions", *record.faults]
            own += wider if record.faults else []
        if own:
            expected[name] = own
    return expected


def as_warnings(
    results: Sequence[Result], expected: Mapping[str, Sequence[str]]
) -> Iterator[Result]:
    for result in results:
        hosts = result.hosts if result.status == "fail" else ()
        known = tuple(name for name in hosts if {_ANY, result.id} & set(expected.get(name, ())))
        others = tuple(name for name in hosts if name not in known)
        # A failure between hosts cannot be split.
        if not known or (others and not result.pinned):
            yield result
            continue
        if others:
            yield replace(result, hosts=others)
        yield replace(result, status="warn", hosts=known, message=f"Away. {result.message}")
