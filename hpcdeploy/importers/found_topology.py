"""Switches from the InfiniBand fabric, and NVLink domains from the GPUs' cliques."""

from collections import Counter
from collections.abc import Callable, Mapping

from hpcdeploy.agent.probe.command import Output, Run
from hpcdeploy.base.hostlist import brief, natural
from hpcdeploy.checks.readers import fabric
from hpcdeploy.checks.readers.cliques import read_cliques
from hpcdeploy.importers import odd_hosts, racks
from hpcdeploy.importers.site import NOT_CARRIED, Selection, Site
from hpcdeploy.importers.survey import Evidence


def add_domains(site: Site, found: Mapping[str, Evidence]) -> None:
    in_racks = [name for name in found if racks.is_in_a_rack(site, name)]
    if not in_racks:
        return
    cliques: dict[str, list[str]] = {}
    outside = []
    for name in sorted(in_racks, key=natural):
        if own := Counter(filter(None, read_cliques(found[name].cliques))):
            cliques.setdefault(own.most_common(1)[0][0], []).append(name)
        else:
            outside.append(name)
    _place_absent_hosts(site, found, list(cliques.values()))
    shared = [hosts for hosts in cliques.values() if len(hosts) > 1]
    racks.declare(site, shared)
    outside += [hosts[0] for hosts in cliques.values() if len(hosts) == 1]
    if shared and outside:
        remedy = "If it is in a rack, mend its NVLinks and add it to `nvlink_domains`."
        message = "shares an NVLink domain with no other host that answered"
        odd_hosts.point_out(site, outside, message, remedy, remark=False)


def _place_absent_hosts(
    site: Site, found: Mapping[str, Evidence], cliques: list[list[str]]
) -> None:
    """A host that did not answer joins the rest of its block in Slurm, if they are one clique."""
    clique_of = {name: number for number, hosts in enumerate(cliques) for name in hosts}
    absent = {name for name, node in site.nodes.items() if name not in found and node.gpus}
    placed = []
    for block in site.blocks:
        if len(numbers := {clique_of[name] for name in block if name in clique_of}) == 1:
            own = [name for name in block if name in absent]
            cliques[numbers.pop()] += own
            placed += own
    if placed:
        site.guesses.append(f"{brief(placed)}: in the NVLink domain of its block in topology.conf.")
    if unplaced := sorted(site.nodes.keys() - found.keys() - set(placed), key=natural):
        message = f"{brief(unplaced)} did not answer, so it is in no NVLink domain."
        site.warn(None, NOT_CARRIED, message, "If it is in a rack, add it to `nvlink_domains`.")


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
