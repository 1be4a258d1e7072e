"""What a run was meant to look at, and did not. That is never a pass."""

from collections.abc import Iterator, Sequence

from hpcdeploy.agent.health.result import Result
from hpcdeploy.agent.health.traits import Needs
from hpcdeploy.base.hostlist import fold
from hpcdeploy.base.problems import Problem
from hpcdeploy.checks.engine.registry import GROUPS, all_checks
from hpcdeploy.checks.engine.run import stems
from hpcdeploy.checks.store.evidence import StoredEvidence


def _tested(result: Result) -> bool:
    """A figure with nothing to compare it with is a `skip`, and yet the test ran."""
    return result.status != "skip" or isinstance(result.measured, int | float)


def untested(record: StoredEvidence, results: Sequence[Result]) -> Iterator[Problem]:
    by_name: dict[str, list[Result]] = {}
    for result in results:
        for name in dict.fromkeys(stems(result.id)):
            by_name.setdefault(name, []).append(result)
    # A group that applies to no host, and a load that the file turns off, were not meant to run.
    meant = {name for name, own in by_name.items() if any(result.hosts for result in own)}
    named = [name for name in record.only if name not in GROUPS or name in meant]
    loads = [
        check.id
        for check in all_checks().values()
        if check.level == "full" and Needs.LOAD in check.traits.needs and check.id in meant
    ]
    nothing = [n for n in dict.fromkeys([*named, *loads]) if not any(map(_tested, by_name[n]))]
    if "gpu.compute" in nothing and "gpu.compute" in meant:
        remedy = "Name a Python with CUDA PyTorch in --python, or run it when the hosts are idle."
        why = by_name["gpu.compute"][0].message
        yield Problem("no-gpu-loaded", f"No GPU was loaded. {why}", remedy)
    if nothing:
        remedy = "Mend what each names and run it again, or give it a `skip` under `checks`."
        yield Problem("not-tested", f"Nothing was tested by {', '.join(nothing)}.", remedy)
    left_out = {
        host
        for name in loads
        if name not in nothing
        for result in by_name[name]
        if not _tested(result)
        for host in result.hosts
    }
    if left_out:
        message = f"Some loads left out {fold(left_out)}."
        yield Problem("not-tested", message, "Check those hosts again later.", "warning")
    if broken := dict.fromkeys(result.id for result in results if result.incomplete):
        remedy = "Look at the findings of each."
        yield Problem("not-judged", f"No verdict was reached by {', '.join(broken)}.", remedy)
