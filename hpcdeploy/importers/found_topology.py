"""Switches from the InfiniBand fabric, and NVLink domains from the GPUs' cliques."""

from collections import Counter
from collections.abc import Callable, Mapping

from hpcdeploy.agent.probe.command import Output, Run
from hpcdeploy.base.hostlist import brief, natural
from hpcdeploy.checks.readers import fabric
from hpcdeploy.checks.readers.cliques import read_cliques
from hpcdeploy.importers import odd_hosts
from hpcdeploy.importers.site import Selection, Site
from hpcdeploy.importers.survey import Evidence
from hpcdeploy.spec.topology import spans_hosts


def add_domains(site: Site, found: Mapping[str, Evidence]) -> None:
    in_racks = [n for n in found if any(spans_hosts(gpus.model) for gpus in site.nodes[n].gpus)]
    if not in_racks:
        return
    cliques: dict[str, list[str]] = {}
    outside = []
    for name in sorted(in_racks, key=natural):
        if own := Counter(filter(None, read_cliques(found[name].cliques))):
            cliques.setdefault(own.most_common(1)[0][0], []).append(name)
        else:
            outside.append(name)
    racks = [hosts for hosts in cliques.values() if len(hosts) > 1]
    digits = len(str(len(racks)))
    site.keys["nvlink_domains"] = {
        f"rack{number:0{digits}}": Selection(frozenset(hosts))
        for number, hosts in enumerate(racks, 1)
    }
    outside += [hosts[0] for hosts in cliques.values() if len(hosts) == 1]
    if racks and outside:
        remedy = "If it is in a rack, mend its NVLinks and add it to `nvlink_domains`."
        message = "shares an NVLink domain with no other host"
        odd_hosts.point_out(site, outside, message, remedy, remark=False)


def add_switches(
    site: Site, found: Mapping[str, Evidence], ask: Callable[[str, Run], Output]
) -> None:
    """Only Slurm has a use for them, and a topology that the site has written stays."""
    scheduler = site.keys.get("scheduler")
    if not scheduler or scheduler.get("kind") != "slurm":
        return
    if site.files.keys() & {"topology.conf", "topology.yaml"}:
        return
    listings = {
        name: found[name].ports if name in found else ""
        for name, node in site.nodes.items()
        if "compute" in node.roles
    }
    scans = fabric.scan(listings, ask)
    cabled = [
        name
        for name in listings.keys() & found.keys()
        if any(a.active and a.link_layer == "InfiniBand" for a in found[name].stock.adapters)
    ]
    if scans.problem or (cabled and not scans.texts):
        why = scans.problem or f"ibstat shows no port on {brief(cabled)}"
        remedy = "Install infiniband-diags, and log in as a user with sudo."
        site.drop(None, "The InfiniBand topology", why, remedy)
        return
    cabling = fabric.cabling(listings, scans)
    if not cabling.branches:
        return
    site.keys["switches"] = {
        name: {"nodes": Selection(frozenset(below))} if kind == "Nodes" else {"switches": [*below]}
        for name, kind, below in cabling.branches
    }
    site.guesses.append(
        "`switches`, from the InfiniBand fabric. Once you manage `scheduler`, Slurm keeps each "
        "job within one fabric."
    )
    if cabling.crossed:
        message = "has a rail on other leaf switches than its other rails"
        odd_hosts.point_out(site, cabling.crossed, message, "Check its cables.", remark=False)
