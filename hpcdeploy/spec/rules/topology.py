"""Rules for NVLink domains."""

from hpcdeploy import catalog
from hpcdeploy.base.hostlist import brief
from hpcdeploy.spec import topology
from hpcdeploy.spec.cluster import Cluster, Group
from hpcdeploy.spec.rules.rule import SELECTORS, Finding, Findings, rule


@rule("nvlink_domains", "nodes.*.gpus", *SELECTORS)
def each_host_is_in_one_nvlink_domain(cluster: Cluster) -> Findings:
    if cluster.spec.nvlink_domains is None:
        for name, group in cluster.groups.items():
            if 0 < (size := topology.rack_size(group)) < len(group.spec.hosts):
                message = f"Its hosts are taken to fill racks of {size}, in order of their names."
                remedy = "List the racks in `nvlink_domains`. `init --discover` finds them."
                yield Finding(("nodes", name, "gpus"), "missing", message, remedy, "warning")
        return
    taken: set[str] = set()
    for name, hosts in topology.domains(cluster).items():
        path = ("nvlink_domains", name)
        if twice := taken.intersection(hosts):
            message = f"{brief(twice)} is in another NVLink domain too."
            yield Finding(path, "conflict", message, "Name each host once.")
        if without := [host for host in hosts if not cluster.hosts[host].group.spec.gpus]:
            yield Finding(path, "conflict", f"{brief(without)} has no GPUs.", "Leave it out.")
        count = sum(cluster.hosts[host].group.spec.gpu_count for host in hosts)
        if count > topology.GPUS_IN_A_RACK:
            message = f"It has {count} GPUs, and a rack has {topology.GPUS_IN_A_RACK}."
            yield Finding(path, "conflict", message, "Give each rack a domain.", "warning")
        if boards := [host for host in hosts if _links_stay_inside(cluster.hosts[host].group)]:
            message = f"The GPUs of {brief(boards)} have no NVLinks to other hosts."
            yield Finding(path, "conflict", message, "Leave those hosts out.", "warning")
        taken.update(hosts)
    in_racks = (name for name, host in cluster.hosts.items() if topology.rack_size(host.group))
    if taken and (left_out := [name for name in in_racks if name not in taken]):
        message = f"{brief(left_out)} is in no NVLink domain, so it gets no IMEX."
        remedy = "If it is in a rack, add it to that rack's domain."
        yield Finding(("nvlink_domains",), "missing", message, remedy, "warning")


def _links_stay_inside(group: Group) -> bool:
    """Of a model that the catalogue lacks, nothing is known."""
    models = [entry.model for entry in group.spec.gpus]
    return bool(models) and all(map(catalog.gpu, models)) and not topology.rack_size(group)
