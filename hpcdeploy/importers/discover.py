"""A site from a look at its hosts."""

from collections.abc import Callable, Container, Mapping
from pathlib import Path

from hpcdeploy.agent.probe.command import Output, Run
from hpcdeploy.base.hostlist import brief
from hpcdeploy.base.problems import Failure
from hpcdeploy.importers import found_hardware, found_scheduler, found_topology, odd_hosts
from hpcdeploy.importers.found_networks import add_networks
from hpcdeploy.importers.found_storage import add_storage
from hpcdeploy.importers.reach import address_of, short_name
from hpcdeploy.importers.site import Node, Site, is_host
from hpcdeploy.importers.slurm_includes import Files
from hpcdeploy.importers.survey import Discovery, Evidence


def discover(hosts: str, doing: Callable[[str], None], lab_beside: Path | None = None) -> Site:
    survey = Discovery(hosts, lab_beside)
    doing(f"Looking at {brief(survey.hosts)}")
    found, problems = survey.gather()
    if not found:
        raise Failure(*problems)
    site = site_of(survey.hosts, survey.user, found, survey.files_of, survey.run)
    site.problems = problems + site.problems
    if survey.lab:
        _keep_to_the_lab(site, survey.lab)
    return site


def _keep_to_the_lab(site: Site, lab: str) -> None:
    """The lab's hosts may have the names of real ones, which the file must never reach."""
    site.keys["connection"] = "lab"
    # A lab is found by the start of its cluster's name.
    if site.name[:20] != lab:
        site.guesses.append(f"The name `{lab}`, which is that of the lab.")
        site.name = lab


def site_of(
    targets: list[str],
    user: str | None,
    evidence: Mapping[str, Evidence],
    files_of: Callable[[str, str], Files],
    run: Callable[[str, Run], Output],
) -> Site:
    """`evidence` lacks the targets that did not answer."""
    site = Site(
        "cluster",
        [
            "What `hpcdeploy init --discover` found. "
            "`hpcdeploy validate` checks the hosts against it."
        ],
    )
    slurm = found_scheduler.read_slurm(site, evidence, files_of)
    names = _names(targets, evidence, slurm)
    found = {names[target]: own for target, own in evidence.items()}
    for target, name in names.items():
        node = found_hardware.node_of(name, found[name]) if name in found else Node(name)
        node.target, node.ssh = target, {"user": user} if user else {}
        in_slurm = slurm.nodes.get(name) if slurm else None
        node.roles = set(in_slurm.roles) if in_slurm else set() if slurm else {"compute"}
        if name not in found:
            node.remarks.append("It did not answer, so nothing here was seen.")
        site.nodes[name] = node
    if not slurm:
        found_scheduler.add_other_scheduler(site, found)
        if "scheduler" not in site.keys:
            site.guesses.append(f"{brief(site.nodes)}: compute, since no scheduler says otherwise.")
    _compare_hardware(site, found, slurm.nodes if slurm else ())
    if slurm:
        found_scheduler.add_slurm(site, slurm, found)
    add_networks(site, found)
    target_of = {name: target for target, name in names.items()}
    found_topology.add_switches(site, found, lambda name, question: run(target_of[name], question))
    found_topology.add_domains(site, found)
    add_storage(site, {name: own.stock.mountinfo for name, own in found.items()})
    # The file has the keys in this order, and the longest reads best at the end.
    site.keys["scheduler"] = site.keys.pop("scheduler", {})
    if without := [name for name, own in found.items() if not own.has_root]:
        site.keys["become"] = False
        message = (
            f"The login has no sudo without a password on {brief(without)}, "
            "so the file says `become: false`."
        )
        site.warn(
            None,
            "no-root",
            message,
            "Checks that need root will skip. Give it sudo, and remove that line.",
        )
    return site


def _names(
    targets: list[str], evidence: Mapping[str, Evidence], slurm: Site | None
) -> dict[str, str]:
    """The name for each target: Slurm's, since jobs ask for hosts by it; else as given, but its own
    for an address.
    """
    aliases: dict[str, str] = {}
    for node in slurm.nodes.values() if slurm else ():
        for alias in filter(None, (node.target, node.own_settings.get("NodeHostname"), node.name)):
            aliases[short_name(alias)] = node.name
    names, taken = {}, {target.lower() for target in targets}
    for target in targets:
        own = evidence[target].stock.hostname if target in evidence else ""
        name = aliases.get(short_name(target)) or aliases.get(short_name(own))
        name = name or (own if address_of(target) and is_host(own) else target)
        names[target] = (
            name if name.lower() not in taken or name.lower() == target.lower() else target
        )
        taken.add(names[target].lower())
    return names


def _compare_hardware(site: Site, found: Mapping[str, Evidence], in_slurm: Container[str]) -> None:
    systems = {
        name: f"{e.machine.os_id} {e.machine.os_version} on {e.machine.arch}"
        for name, e in found.items()
    }
    drivers = {
        name: gpus[0][1]
        for name, e in found.items()
        if (gpus := found_hardware.listed_gpus(e.gpus.out))
    }
    odd_hosts.compare_hardware(site, systems, drivers, in_slurm)
    if drivers:
        # The oldest, since it limits the choice of CUDA.
        site.keys["nvidia"] = {"driver": min(drivers.values(), key=int)}
    troubles: dict[str, list[str]] = {}
    unknown: dict[str, list[str]] = {}
    for name, evidence in found.items():
        if trouble := found_hardware.gpu_trouble(evidence):
            troubles.setdefault(trouble, []).append(name)
        if not (site.nodes[name].os and site.nodes[name].arch):
            unknown.setdefault(systems[name], []).append(name)
    for trouble, hosts in troubles.items():
        odd_hosts.point_out(
            site,
            hosts,
            f"may have more GPUs than were seen: {trouble}",
            "Install or mend the driver.",
        )
    for system, hosts in unknown.items():
        why = f"hpcdeploy does not know {system}"
        site.drop(
            None, f"The system of {brief(hosts)}", why, "They can be checked, and get environments."
        )
