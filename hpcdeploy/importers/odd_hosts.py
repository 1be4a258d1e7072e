"""Points out the host that differs from its peers."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

from hpcdeploy.base.hostlist import brief
from hpcdeploy.importers.site import Node, Site, size_text, stem

_MEND = "Mend it and move it into their group, unless it is meant to differ."


def point_out(site: Site, hosts: list[str], message: str, remedy: str, remark: bool = True) -> None:
    site.warn(None, "odd-host", f"{brief(hosts)} {message}.", remedy)
    for host in hosts if remark else ():
        site.nodes[host].remarks.append(f"Odd: it {message}.")


def peers(nodes: Iterable[Node]) -> list[list[Node]]:
    """Hosts that are called alike and do the same.

    Those with a name of their own, as oak and elm, go together.
    """
    nodes = list(nodes)
    stems = Counter(stem(node.name) for node in nodes)
    found: dict[tuple[str, bool], list[Node]] = {}
    for node in nodes:
        name = stem(node.name)
        found.setdefault((name if stems[name] > 1 else "", "compute" in node.roles), []).append(
            node
        )
    return list(found.values())


def outliers(values: Mapping[str, Any], least: int = 2) -> Iterator[tuple[list[str], Any, Any]]:
    """The few hosts with another value than at least `least` others, their value, and the usual
    one.

    To have more of something is not odd.
    """
    hosts: dict[Any, list[str]] = {}
    for host, value in values.items():
        hosts.setdefault(value, []).append(host)
    usual: Any = max(hosts, key=lambda value: (len(hosts[value]), value), default=None)
    for value, own in hosts.items():
        few = len(own) == 1 or len(own) <= len(values) / 4
        if (
            few
            and len(hosts[usual]) >= least
            and (value < usual if isinstance(value, int) else value != usual)
        ):
            yield own, value, usual


def compare_hardware(
    site: Site, systems: Mapping[str, str], drivers: Mapping[str, str], in_slurm: Container[str]
) -> None:
    """Among the hosts that `systems` has. For those `in_slurm`, slurm.conf says what is meant."""
    nodes = [site.nodes[name] for name in systems]

    def compare(
        group: list[Node], trait: Callable[[Node], Any], says: Callable[[Any], str]
    ) -> None:
        for hosts, value, usual in outliers({node.name: trait(node) for node in group}):
            point_out(site, hosts, f"has {says(value)}, and its peers have {says(usual)}", _MEND)

    for group in peers(nodes):
        compare(group, lambda node: systems[node.name], str)
        compare(group, lambda node: node.cpu_count, "{} CPUs".format)
        compare(group, lambda node: node.memory, lambda size: f"{size_text(size)} of memory")
        short = _short_of_gpus(site, group, in_slurm, least=2)
        # A few GPU hosts may be called like many without, so they are also compared among
        # themselves.
        for models in {_models(node) for node in group if node.gpus}:
            alike = [node for node in group if _models(node) == models and node.name not in short]
            _short_of_gpus(site, alike, in_slurm, least=1)
    for hosts, value, usual in outliers(drivers):
        point_out(
            site,
            hosts,
            f"has driver {value}, and the other hosts have {usual}",
            "Install the same.",
            remark=False,
        )


def _short_of_gpus(site: Site, group: list[Node], in_slurm: Container[str], least: int) -> set[str]:
    """A host that has lost a GPU gets its peers' number, or `validate` would pass it."""
    short = set()
    for hosts, count, usual in list(outliers({one.name: one.gpu_count for one in group}, least)):
        peer = next(node for node in group if node.gpu_count == usual)
        message = f"has {count} GPUs, and its peers have {usual} GPUs"
        lost = [
            name
            for name in hosts
            if name not in in_slurm and _models(site.nodes[name]) <= _models(peer)
        ]
        for name in lost:
            site.nodes[name].gpus = peer.gpus
        if lost:
            remedy = f"The file says {usual}, so `validate` fails it. Mend it, or correct `gpus`."
            point_out(site, lost, message, remedy, remark=False)
        if others := [name for name in hosts if name not in lost]:
            point_out(site, others, message, _MEND)
        short.update(hosts)
    return short


def _models(node: Node) -> frozenset[str]:
    return frozenset(gpus.model for gpus in node.gpus)
