"""A host's GPUs and adapters are like those of the other hosts of its kind."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from hpcdeploy.agent.health import compare, gpu_fields, ports, smi
from hpcdeploy.agent.health.checks import alike
from hpcdeploy.agent.health.compare import Difference, Fields, Meanings
from hpcdeploy.agent.health.result import Result, folded, passed, warned
from hpcdeploy.agent.health.traits import Harm, Needs
from hpcdeploy.checks.engine.registry import check
from hpcdeploy.checks.engine.survey import Survey, has_gpus
from hpcdeploy.checks.engine.verdicts import grouped, hardware
from hpcdeploy.checks.suites import rdma
from hpcdeploy.checks.suites.gpu_state import STATE, state_of
from hpcdeploy.checks.suites.nodes import recorded_nodes
from hpcdeploy.spec.cluster import Host

# A desktop, or a monitoring agent, holds less.
_HELD_MIB = 1024


def _between_hosts(
    hosts: Sequence[Host], what: str, usual: Callable[[Host], dict[str, Fields]], meanings: Meanings
) -> Iterator[Result]:
    """`usual` gives what a host's own parts agree in, for each kind of part."""
    found: dict[str, list[Difference]] = {}
    for siblings in grouped(hosts, hardware):
        kinds: dict[str, dict[str, Fields]] = {}
        for host in siblings:
            for kind, fields in usual(host).items():
                kinds.setdefault(kind, {})[host.name] = fields
        for members in (members for members in kinds.values() if len(members) > 1):
            for name in members:
                found.setdefault(name, [])
            for one in compare.differences(members, meanings):
                # Jobs still run on a host whose own parts agree.
                harm = Harm.SLOWS_JOBS if one.harm else None
                found[one.part].append(replace(one, part=what, harm=harm))
    same = passed(f"{what} are like the other hosts'.")
    return folded(
        {
            name: compare.worst(own, "the other hosts have", alike.REMEDY) or same
            for name, own in found.items()
        }
    )


@check(
    "gpu.siblings",
    "The GPUs [agree](#comparing) with those of the host's siblings",
    needs=Needs.SIBLINGS,
    harm=Harm.SLOWS_JOBS,
    facts=[STATE],
)
def gpu_siblings(survey: Survey) -> Iterator[Result]:
    def usual(host: Host) -> dict[str, Fields]:
        if isinstance(state := state_of(survey, host), str):
            return {}
        watts = {f"GPU {gpu.index}": gpu.watts for gpu in state.gpus}
        kinds: dict[str, Fields] = {}
        for kind, gpus in alike.gpu_families(survey.node(host)).items():
            fields = compare.agreed(gpus)
            if limit := max(watts[gpu] or 0 for gpu in gpus):
                fields["power_limit"] = f"{limit} W"
            fields["driver_version"] = state.driver
            kinds[kind] = {f: fields[f] for f in fields if gpu_fields.is_compared_between_hosts(f)}
        return kinds

    hosts = list(filter(has_gpus, survey.hosts))
    return _between_hosts(hosts, "The GPUs", usual, gpu_fields.meaning_of)


@check(
    "net.rdma.alike.siblings",
    "The rails' adapters agree in firmware and PCIe link with those of the host's siblings",
    needs=Needs.SIBLINGS,
    harm=Harm.SLOWS_JOBS,
    facts=[rdma.PORTS],
    part_of="net.rdma.alike",
)
def rail_siblings(survey: Survey) -> Iterator[Result]:
    def usual(host: Host) -> dict[str, Fields]:
        families = alike.rail_families(survey.node(host))
        return {kind: compare.agreed(adapters) for kind, adapters in families.items()}

    hosts = [host for host in survey.hosts if rdma.rails_of(survey, host)]
    return _between_hosts(hosts, "The adapters", usual, ports.MEANINGS.get)


@check(
    "gpu.leftovers",
    "On a node with no job, no process uses over 1 GiB of a GPU. A warning",
    needs=Needs.CLUSTER,
    harm=Harm.BREAKS_JOBS,
    facts=[STATE],
)
def leftovers(survey: Survey) -> Iterator[Result]:
    hosts = list(filter(has_gpus, survey.hosts))
    nodes = recorded_nodes(survey) if hosts and survey.cluster.queue else {}
    if isinstance(nodes, str):
        return iter(())

    def judge(host: Host) -> Result | None:
        gpus = smi.visible_gpus(survey.node(host))
        node = nodes.get(host.name)
        if not gpus or (node and not node.idle and not node.parked):
            return None
        held = [gpu for gpu in gpus if gpu.held_mib > _HELD_MIB]
        if not node and (3 * len(held) > len(gpus) or any(gpu.busy for gpu in held)):
            return None
        if not held:
            return passed("No process is left on a GPU.")
        most = max(gpu.held_mib for gpu in held)
        return warned(
            f"{smi.named(gpu.index for gpu in held)}: a process holds {most} MiB, and no job runs.",
            remedy="`nvidia-smi` names it. End it, if it is left from a job.",
        )

    return survey.judge_each(hosts, judge)
