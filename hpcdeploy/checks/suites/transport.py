"""NCCL and MPI take the way between hosts that they should."""

import ipaddress
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from hpcdeploy import catalog
from hpcdeploy.agent.health.links import Link, read_links
from hpcdeploy.agent.health.result import (
    Result,
    Status,
    failed,
    finding,
    folded,
    not_judged,
    passed,
    skipped,
    warned,
)
from hpcdeploy.agent.health.traits import Harm, Needs
from hpcdeploy.agent.probe.command import Run
from hpcdeploy.checks.engine.pythons import torch_environments
from hpcdeploy.checks.engine.registry import check
from hpcdeploy.checks.engine.survey import Fact, Survey, has_gpus, text_of
from hpcdeploy.checks.readers.nccl import Routes, read_routes
from hpcdeploy.checks.suites import rdma
from hpcdeploy.checks.suites.collectives import across_gpus
from hpcdeploy.checks.suites.gpu_state import STATE
from hpcdeploy.checks.suites.network import LINKS
from hpcdeploy.checks.suites.rdma import PORTS
from hpcdeploy.envs import lockfile
from hpcdeploy.envs.locks import lock_path
from hpcdeploy.envs.request import own_variables, package_names
from hpcdeploy.remote.ask import Unknown
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.traffic import cluster_variables

NCCL_CONF = Fact(
    "nccl.conf", Run("grep -s '^NCCL_SOCKET_IFNAME=' /etc/nccl.conf || true"), has_gpus
)
_LOCAL_NAMES = re.compile(r"lo$|docker|virbr|veth|podman|br-[0-9a-f]{12}")


def _links(survey: Survey) -> tuple[dict[str, list[Link]], set[str]]:
    """Each host's usable interfaces, and the addresses that several hosts have, which lead to none
    of the others.
    """
    outputs = {
        host: output
        for host, output in survey.fact(LINKS).items()
        if not isinstance(output, Unknown)
    }
    links = {
        host: [link for link in read_links(output) if link.addresses]
        for host, output in outputs.items()
    }
    counts = Counter(
        address for own in links.values() for link in own for address in link.addresses
    )
    return links, {
        address
        for address, count in counts.items()
        if count > 1 and not ipaddress.ip_address(address).is_link_local
    }


def _is_local(link: Link, repeated: set[str]) -> bool:
    # 169.254 is a management controller's USB link, or a port that got no address.
    first = link.addresses[0]
    return bool(_LOCAL_NAMES.match(link.name)) or first in repeated or first.startswith("169.254.")


def _variables(cluster: Cluster, hosts: Mapping[str, str | None]) -> dict[str, dict[str, str]]:
    """What a job sees on each host, in the environment named for it."""
    own = {name: own_variables(cluster, name) if name else {} for name in set(hosts.values())}
    shared = cluster_variables(cluster)
    return {
        host: shared | cluster.hosts[host].group.spec.variables | own[name]
        for host, name in hosts.items()
    }


@check(
    "nccl.interface",
    "The interface that NCCL would choose reaches the other hosts",
    needs=Needs.SIBLINGS,
    harm=Harm.BREAKS_JOBS,
    facts=[LINKS, NCCL_CONF],
)
def nccl_interface(survey: Survey) -> Iterator[Result]:
    if sum(map(has_gpus, survey.cluster.hosts.values())) < 2:
        return
    (links, repeated) = _links(survey)
    results = {}
    answers = survey.fact(NCCL_CONF)
    environments = torch_environments(survey.cluster, cuda=True)
    variables = _variables(survey.cluster, {name: environments.get(name) for name in answers})
    is_old = {name: _has_old_nccl(survey.cluster, name) for name in {None, *environments.values()}}
    for name, answer in answers.items():
        in_file = next((line.partition("=")[2] for line in text_of(answer).split()), None)
        chosen = variables[name].get("NCCL_SOCKET_IFNAME", in_file)
        if links.get(name):
            results[name] = judge_nccl_interface(
                chosen, links[name], repeated, is_old[environments.get(name)]
            )
    yield from folded(results)


def _has_old_nccl(cluster: Cluster, environment: str | None) -> bool | None:
    """None if no lock tells."""
    if not environment or not (path := lock_path(cluster, environment)).exists():
        return None
    versions = [
        tuple(map(int, re.findall(r"\d+", entry.version)))
        for entry in lockfile.read(path).package
        if re.fullmatch(r"nccl|nvidia-nccl-cu\d+", entry.name)
    ]
    return min(versions) < (2, 28, 3) if versions else None


def nccl_choice(setting: str | None, links: Sequence[Link], is_old: bool = False) -> list[Link]:
    """The interfaces that NCCL takes, in its order: those with an IPv4 address come first.

    Without a setting it tries InfiniBand, and then all but bridges and loopback. A release before
    2.28.3 `is_old`: it does not know libvirt's bridge, and takes links that have no carrier.
    """
    usable = [x for x in links if (x.up or is_old) and x.addresses != ("::1",)]
    usable.sort(key=lambda link: all(":" in address for address in link.addresses))
    rules = ["ib", "^docker,lo" if is_old else "^docker,lo,virbr", "docker", "lo", "virbr"]
    for rule in [setting] if setting and len(setting) > 1 else rules:
        excludes = rule.startswith("^")
        is_exact = rule.removeprefix("^").startswith("=")
        words = rule.removeprefix("^").removeprefix("=").split(",")
        names = tuple(word.partition(":")[0] for word in words if word)
        named = [x for x in usable if (x.name in names if is_exact else x.name.startswith(names))]
        if found := [link for link in usable if (link in named) != excludes]:
            return found
    return []


def judge_nccl_interface(
    setting: str | None, links: Sequence[Link], repeated: set[str], is_old: bool | None = None
) -> Result:
    chosen = nccl_choice(setting, links, bool(is_old))
    how = f"With NCCL_SOCKET_IFNAME {f'at {setting}' if setting else 'unset'}"
    remedy = "Name the cluster's interface in NCCL_SOCKET_IFNAME, under `variables`."
    if not chosen:
        return failed(f"{how}, NCCL finds no interface.", remedy=remedy)
    # Ranks meet over the first. The others carry data only where there is no RDMA.
    if not chosen[0].up or _is_local(chosen[0], repeated):
        return failed(
            f"{how}, NCCL takes {chosen[0].name}, which reaches no other host.", remedy=remedy
        )
    message = f"{how}, NCCL's ranks meet over {chosen[0].name}."
    older = nccl_choice(setting, links, is_old=True)[0]
    if is_old is None and (not older.up or _is_local(older, repeated)):
        return passed(f"{message} Before 2.28.3 it takes {older.name}, and hangs.", remedy=remedy)
    return passed(message)


@check(
    "mpi.interface",
    "Open MPI's interface filter, applied to the real interfaces, chooses no loopback or "
    "container bridge. That is a warning, and choosing no interface fails",
    needs=Needs.SIBLINGS,
    harm=Harm.BREAKS_JOBS,
    facts=[LINKS],
)
def mpi_interface(survey: Survey) -> Iterator[Result]:
    cluster = survey.cluster
    users = [
        name
        for name in sorted(cluster.spec.environments)
        if "openmpi" in package_names(cluster, name)
    ]
    spread = {
        name: hosts
        for name in users
        if len(
            hosts := [
                h.name for h in survey.among(cluster.environment_hosts(name)) if h.has("compute")
            ]
        )
        > 1
    }
    if not spread:
        return
    (links, repeated) = _links(survey)
    results = dict[str, Result]()
    for name, hosts in spread.items():
        variables = _variables(cluster, dict.fromkeys(hosts, name))
        # A host keeps the first finding among its environments.
        for host in (
            h for h in hosts if links.get(h) and (h not in results or results[h].status == "pass")
        ):
            results[host] = judge_mpi_interface(variables[host], links[host], repeated)
    yield from folded(results)


def judge_mpi_interface(
    variables: Mapping[str, str], links: Sequence[Link], repeated: set[str]
) -> Result:
    def listed(link: Link, setting: str) -> bool:
        subnets = [
            ipaddress.ip_network(word, strict=False) for word in re.findall(r"[\d.]+/\d+", setting)
        ]
        return link.name in setting.split(",") or any(
            ipaddress.ip_address(a) in s for a in link.addresses for s in subnets
        )

    include, exclude = (
        variables.get(f"OMPI_MCA_btl_tcp_if_{kind}") for kind in ("include", "exclude")
    )
    used = [
        link
        for link in links
        if (listed(link, include) if include else not listed(link, exclude or "lo"))
    ]
    remedy = (
        "Name the cluster's interface or subnet in OMPI_MCA_btl_tcp_if_include, under `variables`."
    )
    if traps := [link.name for link in used if link.name == "lo" or link.addresses[0] in repeated]:
        message = (
            f"Over TCP, Open MPI would dial {', '.join(traps)}, whose address other hosts have too."
        )
        return warned(message, remedy=remedy)
    if not used:
        return failed("The variables leave Open MPI no interface.", remedy=remedy)
    return passed(f"Over TCP, Open MPI uses {', '.join(link.name for link in used)}.")


@check(
    "nccl.transport",
    "NCCL's log of that run shows RDMA where the host has it, GPUDirect for eight GPUs with "
    "NVLink, and no wrong interface or adapter",
    needs=Needs.PEER | Needs.LOAD,
    harm=Harm.SLOWS_JOBS,
    facts=[STATE, PORTS],
    level="full",
)
def transport(survey: Survey) -> Iterator[Result]:
    found = across_gpus(survey)
    cluster = survey.cluster
    results = {}
    for name in (name for one in found.inquiries for name in one.hosts):
        host = cluster.hosts[name]
        fabrics = [
            network
            for key in host.addresses
            if (network := cluster.spec.networks[key]).kind != "ethernet"
        ]
        adapters = {adapter for network in fabrics for adapter in network.adapters or ()}
        on_board = host.group.spec.gpu_count >= 8 and any(
            (model := catalog.gpu(gpus.model)) and model.nvlink for gpus in host.group.spec.gpus
        )
        routes = read_routes("\n".join(found.logs.get(name, ())))
        results[name] = judge_transport(
            routes, bool(fabrics), bool(rdma.rails_of(survey, host)), adapters, on_board
        )
    yield from folded(results)
    yield from skipped(found.taken)


def judge_transport(
    routes: Routes, declared: bool, has_ports: bool, adapters: set[str], on_board: bool
) -> Result:
    """GPUDirect is expected of eight GPUs `on_board`, with NVLink, whose hosts put an adapter beside
    each.
    """
    networks = sorted({network for network, _ in routes.channels})
    status: Status = "fail" if declared else "warn"
    in_use = routes.bootstrap | (routes.sockets if "Socket" in networks else frozenset())
    if local := sorted(filter(_LOCAL_NAMES.match, in_use)):
        message = f"NCCL uses {', '.join(local)}, which reaches no other host."
        return failed(message, remedy="Set NCCL_SOCKET_IFNAME under `variables`.")
    if routes.over_nvlink and not networks:
        return passed("NCCL uses NVLink between the hosts.")
    if not networks:
        return not_judged("NCCL's log shows no channel between hosts.")
    if "Socket" in networks and (declared or has_ports):
        remedy = (
            "Check NCCL_IB_HCA and NCCL_IB_DISABLE, "
            "and that the host has libibverbs and its adapter's provider."
        )
        return finding(
            status,
            "NCCL falls back to sockets, though the host has RDMA.",
            measured="Socket",
            expected="IB",
            remedy=remedy,
        )
    if adapters and "IB" in networks and (strays := sorted(routes.adapters - adapters)):
        message = (
            f"NCCL also takes {', '.join(strays)}, which the file does not list under `adapters`."
        )
        return warned(message, remedy="Name the fabric's adapters in NCCL_IB_HCA.")
    direct = all(is_direct for _, is_direct in routes.channels)
    if (
        on_board
        and not routes.over_nvlink
        and "Socket" not in networks
        and not any(is_direct for _, is_direct in routes.channels)
    ):
        message = (
            f"NCCL uses {', '.join(networks)} without GPUDirect, so all traffic passes through RAM."
        )
        remedy = (
            "Load nvidia_peermem or use the open kernel modules, "
            "and look at NCCL_NET_GDR_LEVEL and NCCL's version."
        )
        return finding(status, message, remedy=remedy)
    return passed(f"NCCL uses {', '.join(networks)}{' with GPUDirect' if direct else ''}.")
