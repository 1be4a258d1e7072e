"""Rules for NVLink domains."""

from hpcdeploy.base.hostlist import brief
from hpcdeploy.spec import topology
from hpcdeploy.spec.cluster import Cluster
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
        taken.update(hosts)
