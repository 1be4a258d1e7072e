"""The scheduler that runs on the hosts.

Slurm's configuration is imported as `--from-slurm` would.
"""

import re
from collections import Counter
from collections.abc import Callable, Mapping

from hpcdeploy import catalog
from hpcdeploy.base.hostlist import brief
from hpcdeploy.base.problems import BadInput
from hpcdeploy.importers import odd_hosts
from hpcdeploy.importers.site import Layout, Node, Selection, Site
from hpcdeploy.importers.slurm import read_site
from hpcdeploy.importers.slurm_includes import Files
from hpcdeploy.importers.survey import Evidence
from hpcdeploy.schedulers.slurm.conf import usable_mebibytes
from hpcdeploy.spec.values import UNKNOWN_GPU

_OTHERS = {"pbs": ("pbs_server", "pbs_mom"), "gridengine": ("sge_qmaster", "sge_execd")}
_VERSION = re.compile(r"\b([0-9]{2}\.[0-9]{2})\.")
_IDS = re.compile(r"([1-9][0-9]*)\n([1-9][0-9]*)\n")


def read_slurm(
    site: Site, found: Mapping[str, Evidence], files_of: Callable[[str, str], Files]
) -> Site | None:
    """From the controller, if that is among the hosts.

    Where no Slurm daemon runs, a slurm.conf is a leftover.
    """
    remedy = "Import it with --from-slurm."
    holders = [name for name, evidence in found.items() if evidence.stock.slurm_conf]
    if not any(
        daemon.startswith("slurm")
        for evidence in found.values()
        for daemon in evidence.stock.daemons
    ):
        if holders:
            why = "no Slurm daemon runs on these hosts"
            site.drop(None, f"The slurm.conf of {brief(holders)}", why, remedy)
        return None
    if not holders:
        site.drop(None, "Slurm", "its slurm.conf is in none of the usual places", remedy)
        return None
    host = max(holders, key=lambda name: "slurmctld" in found[name].stock.daemons)
    conf = found[host].stock.slurm_conf
    try:
        files = files_of(host, conf)
        version = _VERSION.search(found[host].slurm_version)
        return read_site(files, conf, files.read(conf) or "", version[1] if version else None)
    except BadInput as refused:
        site.problems += [problem._replace(severity="warning") for problem in refused.problems]
        site.drop(None, "Slurm", f"the configuration on {host} cannot be read", remedy)
        return None


def add_slurm(site: Site, slurm: Site, found: Mapping[str, Evidence]) -> None:
    """The hosts are named as Slurm names them by now."""
    site.name, site.files, site.blocks = slurm.name, slurm.files, slurm.blocks
    site.slurm_source = slurm.slurm_source
    site.problems += slurm.problems
    site.subjects |= slurm.subjects
    site.guesses += slurm.guesses
    scheduler = slurm.keys["scheduler"]
    parameters = next(
        (text for key, text in scheduler["settings"].items() if key.lower() == "slurmdparameters"),
        "",
    )
    clients = [n for n in found if n not in slurm.nodes and found[n].stock.slurm_conf]
    if clients:
        site.guesses.append(f"{brief(clients)}: login, since it has a slurm.conf and is no node.")
    for name in clients:
        site.nodes[name].roles.add("login")
    for name, node in site.nodes.items():
        own = slurm.nodes.get(name)
        if own and "compute" in own.roles:
            _merge(
                site,
                node,
                own,
                on_trust="config_overrides" in parameters.lower() or name not in found,
            )
    if not any("login" in node.roles for node in site.nodes.values()):
        for node in site.nodes.values():
            if "controller" in node.roles:
                node.roles.add("login")
                site.guesses.append(f"{node.name}: login too, since no other host seems to be one.")
    if absent := slurm.nodes.keys() - site.nodes.keys():
        site.drop(
            None,
            f"Slurm's {brief(absent)}",
            "it was not among the hosts to look at",
            "Name it too.",
        )
    for name, selection in slurm.sets.items():
        if name not in site.nodes and (hosts := selection.hosts.intersection(site.nodes)):
            site.sets[name] = Selection(hosts)
    partitions = {}
    for name, partition in scheduler["partitions"].items():
        if hosts := partition["nodes"].hosts.intersection(site.nodes):
            sets = tuple(
                name for name in partition["nodes"].sets if name == "all" or name in site.sets
            )
            partitions[name] = {**partition, "nodes": Selection(hosts, sets)}
        else:
            site.drop(
                None, f"The partition {name}", "none of its nodes was looked at", "Name them too."
            )
    site.keys["scheduler"] = {
        "kind": "slurm",
        "version": _version(site, found),
        **_user_ids(site, found),
        **scheduler,
        "partitions": partitions,
    }


def _user_ids(site: Site, found: Mapping[str, Evidence]) -> dict[str, int]:
    """Those of the user `slurm`, where they are not the default. The controller's decide."""
    hosts_by_ids: dict[tuple[int, int], list[str]] = {}
    for name, evidence in found.items():
        if ids := _IDS.fullmatch(evidence.slurm_ids):
            hosts_by_ids.setdefault((int(ids[1]), int(ids[2])), []).append(name)
    if not hosts_by_ids:
        return {}

    def weight(ids: tuple[int, int]) -> tuple[bool, int]:
        hosts = hosts_by_ids[ids]
        return any("controller" in site.nodes[name].roles for name in hosts), len(hosts)

    uid, gid = max(hosts_by_ids, key=weight)
    del hosts_by_ids[uid, gid]
    for (own_uid, own_gid), hosts in hosts_by_ids.items():
        message = f"has the ids {own_uid}:{own_gid} for the user slurm, and the file {uid}:{gid}"
        remedy = "Give that user the same ids on all hosts before you manage `scheduler`."
        odd_hosts.point_out(site, hosts, message, remedy, remark=False)
    keys = {}
    if uid != catalog.SLURM_UID:
        keys["uid"] = uid
    if gid != uid:
        keys["gid"] = gid
    return keys


def _version(site: Site, found: Mapping[str, Evidence]) -> str | None:
    """Only where it is not that of the hosts' system."""
    for name, evidence in found.items():
        if version := _VERSION.search(evidence.slurm_version):
            system = catalog.systems().get(site.nodes[name].os or "")
            return None if system and system.slurm == version[1] else version[1]
    return None


def _merge(site: Site, node: Node, slurm: Node, on_trust: bool) -> None:
    """The hardware is what was found, or what Slurm is told to take on trust.

    Slurm's line stays as it is.
    """
    node.settings, node.own_settings = dict(slurm.settings), slurm.own_settings
    if (slurm.cpu_count or 0) > (node.cpu_count or 2**16) and not on_trust:
        message = f"has {node.cpu_count} CPUs, and {slurm.cpu_count} in slurm.conf"
        odd_hosts.point_out(
            site, [node.name], message, "Check that SMT is on, or correct slurm.conf."
        )
    if on_trust and (slurm.cpu_count or 0) <= (node.cpu_count or 2**16):
        node.cpus = slurm.cpus or node.cpus
    if on_trust and (slurm.memory or 0) <= (node.memory or 2**62):
        node.memory = slurm.memory or node.memory
    if node.cpus != slurm.cpus:
        node.settings = _cpu_keys(slurm.cpus, isinstance(node.cpus, Layout)) | node.settings
    if node.memory != slurm.memory:
        node.settings.setdefault(
            "RealMemory", str(usable_mebibytes(slurm.memory)) if slurm.memory else ""
        )
    _merge_gpus(site, node, slurm, on_trust)


def _cpu_keys(cpus: int | Layout | None, has_layout: bool) -> dict[str, str]:
    keys = ("Sockets", "CoresPerSocket", "ThreadsPerCore")
    if isinstance(cpus, Layout):
        return {"CPUs": str(cpus.total), **dict(zip(keys, map(str, cpus), strict=True))}
    return {"CPUs": str(cpus or ""), **dict.fromkeys(keys if has_layout else (), "")}


def _instances(node: Node) -> Counter[str]:
    """By profile. Whole GPUs count under their model."""
    return Counter(kind for gpus in node.gpus for kind in (gpus.mig or (gpus.model,)) * gpus.number)


def _merge_gpus(site: Site, node: Node, slurm: Node, on_trust: bool) -> None:
    if any(gpus.mig for gpus in slurm.gpus):
        # The host knows how its GPUs are split. slurm.conf has only the sums.
        node.gpus = node.gpus or slurm.gpus
        if _instances(node) != _instances(slurm):
            gres = ",".join(f"gpu:{profile}:{n}" for profile, n in _instances(slurm).items())
            node.settings.setdefault("Gres", gres)
        return
    if slurm.gpu_count > node.gpu_count:
        if not on_trust:
            message = f"has {node.gpu_count} GPUs, and {slurm.gpu_count} in slurm.conf"
            odd_hosts.point_out(
                site,
                [node.name],
                message,
                "The file follows slurm.conf. Mend the host.",
                remark=False,
            )
    elif [gpus.number for gpus in slurm.gpus] != [gpus.number for gpus in node.gpus]:
        gres = ",".join(
            ":".join(filter(None, ("gpu", gpus.type, str(gpus.number)))) for gpus in slurm.gpus
        )
        node.settings.setdefault("Gres", gres)
        return
    models = (
        [gpus.model for gpus in node.gpus]
        if len(node.gpus) == len(slurm.gpus)
        else [UNKNOWN_GPU] * len(slurm.gpus)
    )
    node.gpus = tuple(
        gpus if model == UNKNOWN_GPU else gpus._replace(model=model)
        for gpus, model in zip(slurm.gpus, models, strict=True)
    )


def add_other_scheduler(site: Site, found: Mapping[str, Evidence]) -> None:
    for kind, (server, runner) in _OTHERS.items():
        if not any({server, runner} & set(evidence.stock.daemons) for evidence in found.values()):
            continue
        for name, evidence in found.items():
            site.nodes[name].roles = {"controller"} if server in evidence.stock.daemons else set()
            site.nodes[name].roles |= {"compute"} if runner in evidence.stock.daemons else set()
            site.nodes[name].roles = site.nodes[name].roles or {"login"}
        if others := [name for name in found if site.nodes[name].roles == {"login"}]:
            site.guesses.append(f"{brief(others)}: login, since no daemon of {kind} runs there.")
        site.keys["scheduler"] = {"kind": kind}
        site.drop(
            None,
            f"The configuration of {kind}",
            "only Slurm's is read",
            "Add its queues to `scheduler.partitions`.",
        )
        return
