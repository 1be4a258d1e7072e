"""Which network the ranks of a job meet on."""

from functools import lru_cache

from hpcdeploy.spec.cluster import Cluster, Host, groups_of


def fastest_network(cluster: Cluster, hosts: list[Host]) -> str | None:
    """Of those that all the hosts are on."""
    networks, over_ssh = cluster.spec.networks, {group.ssh_network for group in groups_of(hosts)}

    def merit(name: str) -> tuple[bool, float, int, bool]:
        network = networks[name]
        return network.kind != "ethernet", network.speed or 0, network.mtu or 0, name in over_ssh

    return max(
        (name for name in sorted(networks) if all(name in h.addresses for h in hosts)),
        key=merit,
        default=None,
    )


def job_network(cluster: Cluster) -> str | None:
    """That of all compute hosts.

    None unless there are several, and hpcdeploy manages their links.
    """
    nodes = cluster.with_role("compute")
    if len(nodes) < 2 or not all(host.manages("network") for host in nodes):
        return None
    return fastest_network(cluster, nodes)


@lru_cache(1)
def cluster_variables(cluster: Cluster) -> dict[str, str]:
    """The file's own, over those that lead Open MPI and UCX to that network.

    All are the same on every host.
    """
    chosen: dict[str, str] = {}
    if name := job_network(cluster):
        chosen["UCX_CONFIG_DIR"] = "/etc/ucx"
        subnet = cluster.spec.networks[name].subnet
        tables = [
            cluster.spec.variables,
            *(group.variables for group in cluster.spec.nodes.values()),
        ]
        tables += [environment.variables for environment in cluster.spec.environments.values()]
        # Open MPI takes no IPv6 subnet, and refuses to have both an include and an exclude.
        if subnet.version == 4 and not any(
            "OMPI_MCA_btl_tcp_if_exclude" in table for table in tables
        ):
            chosen["OMPI_MCA_btl_tcp_if_include"] = str(subnet)
    return chosen | cluster.spec.variables
