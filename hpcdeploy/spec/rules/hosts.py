"""Rules for node groups and selectors."""

from collections import Counter

from hpcdeploy import catalog
from hpcdeploy.base.hostlist import fold
from hpcdeploy.base.suggest import sentences
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.document import KeyPath
from hpcdeploy.spec.rules.rule import MANAGE, SELECTORS, Finding, Findings, rule
from hpcdeploy.spec.values import IPAddress


@rule()
def each_host_is_declared_once(cluster: Cluster) -> Findings:
    first_group: dict[str, str] = {}
    for name, group in cluster.spec.nodes.items():
        counts = Counter(host.lower() for host in group.hosts)
        if twice := [host for host, count in counts.items() if count > 1 or host in first_group]:
            message = f"{fold(twice)} is already in nodes.{first_group.get(twice[0], name)}."
            yield Finding(
                ("nodes", name, "hosts"), "duplicate-host", message, "Name each host once."
            )
        first_group.update(dict.fromkeys(counts, name))


@rule("nodes.*.hosts")
def names_have_one_meaning(cluster: Cluster) -> Findings:
    spec = cluster.spec
    for name, group in spec.nodes.items():
        if name == "all" and len(spec.nodes) > 1:
            yield Finding(
                ("nodes", name), "name-clash", "`all` selects every host.", "Rename the group."
            )
        elif name in cluster.hosts and group.hosts != (name,):
            message = f"{name!r} is a group and a host, and selects the group."
            yield Finding(("nodes", name), "name-clash", message, "Rename the group.", "warning")
        if reserved := {"all", "ungrouped"}.intersection(group.hosts):
            message = f"{min(reserved)!r} is a reserved word."
            yield Finding(("nodes", name, "hosts"), "name-clash", message, "Rename the host.")
    for name in spec.sets:
        if name == "all" or name in spec.nodes or name in cluster.hosts:
            yield Finding(
                ("sets", name), "name-clash", f"{name!r} already selects hosts.", "Rename the set."
            )


@rule(*SELECTORS)
def selectors_name_known_hosts(cluster: Cluster) -> Findings:
    spec = cluster.spec
    selectors: dict[KeyPath, tuple[str, ...]] = {
        ("sets", name): terms for name, terms in spec.sets.items()
    }
    for name, store in spec.storage.items():
        selectors["storage", name, "nodes"] = store.nodes
        selectors["storage", name, "no_root_squash"] = store.no_root_squash
    selectors |= {
        ("environments", name, "nodes"): env.nodes or () for name, env in spec.environments.items()
    }
    selectors |= {
        ("scheduler", "partitions", name, "nodes"): p.nodes
        for name, p in cluster.partitions.items()
    }
    selectors |= {
        ("networks", name, "subnet_manager"): n.subnet_manager or ()
        for name, n in spec.networks.items()
    }
    selectors |= {
        ("switches", name, "nodes"): switch.nodes or () for name, switch in spec.switches.items()
    }
    selectors |= {
        ("nvlink_domains", name): own for name, own in (spec.nvlink_domains or {}).items()
    }
    selectors |= {("extras", name, "nodes"): extra.nodes for name, extra in spec.extras.items()}
    for name, repository in spec.packages.repositories.items() if spec.packages else ():
        selectors["packages", "repositories", name, "nodes"] = repository.nodes
    for path, terms in selectors.items():
        for term in terms:
            try:
                cluster.names([term])
            except ValueError as error:
                yield Finding(path, "unknown-reference", *sentences(error))


@rule("connection")
def a_local_cluster_is_one_host(cluster: Cluster) -> Findings:
    if cluster.connection == "local" and len(cluster.hosts) > 1:
        message = f"`local` is this machine alone, and the file has {len(cluster.hosts)} hosts."
        yield Finding(
            ("connection",), "conflict", message, "Keep one host, or use `connection: ssh`."
        )


@rule("nodes.*.hosts", "ssh", "nodes.*.ssh")
def gateways_are_hosts(cluster: Cluster) -> Findings:
    for name, group in cluster.groups.items():
        if gateway := group.ssh.gateway:
            path = (
                ("nodes", name, "ssh", "gateway")
                if group.spec.ssh and group.spec.ssh.gateway
                else ("ssh", "gateway")
            )
            if gateway not in cluster.hosts:
                remedy = "Add it under `nodes`, or name it as `jump`."
                yield Finding(path, "unknown-reference", f"No host is named {gateway!r}.", remedy)
            elif cluster.hosts[gateway].group.ssh.gateway not in (None, gateway):
                yield Finding(
                    path,
                    "conflict",
                    f"{gateway} lies behind a gateway itself.",
                    "Use one level of gateways.",
                )


@rule("nodes.*.hosts", "nodes.*.roles")
def bmcs_can_be_reached(cluster: Cluster) -> Findings:
    for name, group in cluster.spec.nodes.items():
        path = ("nodes", name, "bmc")
        if group.bmc and not cluster.controller:
            message = "BMCs are reached from the controller, and the file has none."
            yield Finding(path, "missing", message, "Give a host the role `controller`.")
        if group.bmc and group.bmc.certificates and group.bmc.protocol != "redfish":
            remedy = "Set `protocol: redfish`, or remove it."
            yield Finding((*path, "certificates"), "conflict", "IPMI has no certificates.", remedy)


@rule("nodes.*.hosts")
def each_host_has_a_bmc_of_its_own(cluster: Cluster) -> Findings:
    if not any(group.bmc for group in cluster.spec.nodes.values()):
        return
    hosts = {one: name for name, host in cluster.hosts.items() for one in host.addresses.values()}
    bmcs: dict[tuple[IPAddress, int | None], str] = {}
    for name, group in cluster.spec.nodes.items():
        if not group.bmc:
            continue
        path = ("nodes", name, "bmc", "address")
        if lacking := [host for host in group.hosts if not cluster.hosts[host].bmc_address]:
            remedy = "List it in the map. `BASE + n` needs a name that ends in a number."
            yield Finding(path, "address", f"{fold(lacking)} has no BMC address.", remedy)
        clashes = []
        for host in group.hosts:
            if address := cluster.hosts[host].bmc_address:
                other = bmcs.setdefault((address, group.bmc.port), host)
                if other != host or address in hosts:
                    owner = f"the BMC of {other}" if other != host else hosts[address]
                    clashes.append(f"The BMC of {host} has {address}, and so has {owner}.")
        if clashes:
            yield Finding(path, "conflict", clashes[0], "Give each BMC an address of its own.")


@rule("os", "nodes.*.os", *MANAGE)
def packages_need_a_system(cluster: Cluster) -> Findings:
    for name, group in cluster.groups.items():
        if group.needs_packages and not group.system:
            message = f"nodes.{name} has no `os`, so its packages cannot be chosen."
            remedy = f"Before `apply`, set `os` to one of {', '.join(catalog.systems())}."
            yield Finding(("nodes", name), "no-os", message, remedy, "warning")
