"""Before any change, each host's package manager says whether it can do what the plan needs."""

import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from hpcdeploy.agent.probe.rehearsal import Rehearse, Transaction
from hpcdeploy.catalog import version
from hpcdeploy.deploy.changes import Pending, Plan
from hpcdeploy.deploy.findings import Findings
from hpcdeploy.remote.ask import Unknown, ask
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.state.resources import Block, Command, File, Package, Resource

# A problem's code, what follows the hosts' names, and the remedy.
Objection = tuple[str, str, str]
_SETTINGS = re.compile(r"/etc/(apt|dnf|yum\.repos\.d)/")
# chrony is meant to take their place.
_TIME_DAEMONS = {"systemd-timesyncd", "ntp", "ntpsec", "openntpd"}
_KERNEL_PACKAGE = re.compile(r"(linux-(headers|modules-extra)|kernel(-64k)?-(devel|modules))-[0-9]")
_KERNEL_REMEDY = (
    "The repositories have left the running kernel behind. Update the kernel and reboot, "
    "or add the repository of its release, such as the vault."
)


def rehearse(cluster: Cluster, plan: Plan, adopt: Collection[str]) -> Plan:
    """Adds to the plan's refusals. It takes a round trip only for hosts that install something."""
    pending: dict[str, list[Pending]] = defaultdict(list)
    for item in plan.pending:
        pending[item.part.host].append(item)
    questions = {
        host: Rehearse(system.installer, requests, settings(items))
        for host, items in pending.items()
        if (requests := _requests(items)) and (system := cluster.hosts[host].group.system)
    }
    if not questions:
        return plan
    findings = Findings()
    asked = ask(cluster, {host: [question] for host, question in questions.items()})
    for host, answers in asked.answers.items():
        try:
            transactions = answers[questions[host]]
        except Unknown as error:
            what = f"the package manager does not say what it would do: {error}"
            findings.refuse(host, "no-package", what, "Check that it reaches its repositories.")
            continue
        for objection in judge(pending[host], transactions, adopt):
            findings.refuse(host, *objection)
    return plan.refusing(*findings.refusals)


def _changing(items: Sequence[Pending]) -> list[Resource]:
    return [r for item in items for r in item.part.resources if r.id in item.changes]


def _requesting(items: Sequence[Pending]) -> list[Command]:
    return [r for r in _changing(items) if isinstance(r, Command) and r.requests]


def _packages(items: Sequence[Pending]) -> dict[str, Package]:
    return {r.name: r for r in _changing(items) if isinstance(r, Package)}


def installed_by(items: Sequence[Pending]) -> list[str]:
    return list(_packages(items))


def _requests(items: Sequence[Pending]) -> tuple[str, ...]:
    """The packages come first, all together."""
    names = _packages(items)
    scripts = [command.requests for command in _requesting(items)]
    return (shlex.join(["echo", *names]), *scripts) if names or scripts else ()


def settings(items: Sequence[Pending]) -> tuple[tuple[str, str], ...]:
    """The files of the package manager that are about to be written."""
    return tuple(
        (r.name, r.text if isinstance(r, Block) else (r.content or b"").decode(errors="replace"))
        for r in _changing(items)
        if isinstance(r, File | Block) and _SETTINGS.match(r.name)
    )


def judge(
    items: Sequence[Pending], transactions: Sequence[Transaction], adopt: Collection[str]
) -> Iterator[Objection]:
    packages = _packages(items)
    plain, *others = transactions
    knows_all = not any(isinstance(r, Command) and r.adds_repositories for r in _changing(items))
    if knows_all and plain.missing:
        first = packages.get(plain.missing[0]) or next(iter(packages.values()))
        yield _missing(plain.missing, plain.error, first.remedy)
    elif knows_all and plain.error:
        what = f"its packages cannot be installed: {plain.error.rstrip('.')}"
        yield "no-package", what, "Mend that with the host's package manager."
    to_come = {} if knows_all else {n: packages[n].expected for n in plain.missing if n in packages}
    yield from _other_release(packages, plain.installed | to_come)
    sections = {item.part.section for item in items if _packages([item])}.difference(adopt)
    lost = [f"remove {name}" for name in plain.removed if name not in _TIME_DAEMONS]
    lost += [f"downgrade {name}" for name in plain.downgraded]
    if lost and sections:
        remedy = f"Pass `--adopt {','.join(sorted(sections))}` to allow that."
        yield "adopt", f"installing its packages would {', '.join(lost)}", remedy
    # What these remove is the old driver, which their guard has told of.
    for command, transaction in zip(_requesting(items), others, strict=True):
        if kernel := [name for name in transaction.missing if _KERNEL_PACKAGE.match(name)]:
            yield _missing(kernel, transaction.error, _KERNEL_REMEDY)
        elif transaction.missing and knows_all:
            yield _missing(transaction.missing, transaction.error, command.remedy)
        yield from _stubs(transaction)


def _missing(names: Sequence[str], error: str, remedy: str) -> Objection:
    cause = f" ({error})" if error else ""
    return "no-package", f"no repository has {', '.join(names)}{cause}", remedy


def _other_release(packages: dict[str, Package], offers: dict[str, str]) -> Iterator[Objection]:
    """A node whose Slurm is newer than the controller's is of as little use as an old one."""
    for name, package in packages.items():
        offered = re.search(r"[0-9]+\.[0-9]+", offers.get(name, ""))
        wanted = version(package.lowest)[:2] if package.lowest else None
        if not offered or not wanted or version(offered[0]) == wanted:
            continue
        has = f"its repositories have {name} {offered[0]}, which is"
        if version(offered[0]) < wanted:
            yield "old-package", f"{has} older than {package.lowest}", package.remedy
        else:
            remedy = "Take the newer one out of them, or raise `scheduler.version` first."
            yield "new-package", f"{has} newer than {package.lowest}", remedy
        return


def _stubs(transaction: Transaction) -> Iterator[Objection]:
    """Ubuntu keeps the packages of an old driver branch, and lets them depend on a later one."""
    branches = {
        found[1]
        for name in transaction.installed
        if (found := re.match(r"nvidia-(?:headless|driver|dkms)-([0-9]{3})\b", name))
    }
    if len(branches) > 1:
        what = f"the packages of driver {min(branches)} now install driver {max(branches)}"
        remedy = f'Set `nvidia.driver: "{max(branches)}"`, or name `nvidia.repository`.'
        yield "other-branch", what, remedy
