"""Each host's BMC."""

from hpcdeploy.agent.power.bmc import Bmc
from hpcdeploy.spec.cluster import Cluster

_PORTS = {"ipmi": 623, "redfish": 443}


def bmcs_of(cluster: Cluster) -> dict[str, Bmc]:
    """By host. A lab's BMCs speak IPMI, whatever the file says."""
    found = {}
    for name, host in cluster.hosts.items():
        if (declared := host.group.spec.bmc) and host.bmc_address:
            protocol = "ipmi" if cluster.connection == "lab" else declared.protocol
            found[name] = Bmc(
                protocol=protocol,
                address=str(host.bmc_address),
                port=declared.port or _PORTS[protocol],
                user=declared.user,
                password_file=declared.password_file,
                certificates=declared.certificates,
            )
    return found
