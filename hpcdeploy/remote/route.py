"""The way to one host. The probe and Ansible both use it, so they reach the same machine."""

import re
import shlex
from dataclasses import dataclass

from hpcdeploy.spec.cluster import Cluster, Host
from hpcdeploy.spec.lab import lab_folder

# A peer is dead once it has missed this many signs of life.
ALIVE_SECONDS = 10
ALIVE_COUNT = 6
# Never prompt, and notice a dead peer.
SSH_OPTIONS = (
    "BatchMode=yes",
    "ConnectTimeout=10",
    f"ServerAliveInterval={ALIVE_SECONDS}",
    f"ServerAliveCountMax={ALIVE_COUNT}",
)
# The ssh that reaches a jump host gets none of those options. This keeps it from prompting too.
SSH_ENVIRONMENT = {"SSH_ASKPASS_REQUIRE": "force", "SSH_ASKPASS": "false"}


@dataclass(frozen=True)
class Route:
    address: str
    user: str | None = None
    port: int | None = None
    identity_file: str | None = None
    arguments: tuple[str, ...] = ()

    def ssh_command(self) -> list[str]:
        command = ["ssh", "-T", *self.arguments, *(f"-o{option}" for option in SSH_OPTIONS)]
        for flag, value in (("-l", self.user), ("-p", self.port), ("-i", self.identity_file)):
            command += [flag, str(value)] if value else []
        return [*command, "--", self.address]


def gateway_of(cluster: Cluster, host: Host) -> str | None:
    gateway = host.group.ssh.gateway
    return gateway if cluster.connection == "ssh" and gateway != host.name else None


def route(cluster: Cluster, host: Host, from_gateway: bool = False) -> Route | None:
    """None stands for this machine."""
    if cluster.connection == "local":
        return None
    if cluster.connection == "lab":
        # That file sends every connection through the lab's switch. While the lab is down ssh fails
        # for want of it.
        return Route(host.name, "root", arguments=("-F", str(lab_folder(cluster) / "ssh_config")))
    ssh = host.group.ssh
    address = (
        ssh.host.replace("{name}", host.name) if ssh.host else str(host.ssh_address or host.name)
    )
    if from_gateway:
        return Route(address, ssh.user, ssh.port)
    key = str(cluster.local_path(ssh.identity_file)) if ssh.identity_file else None
    if (gateway := gateway_of(cluster, host)) and (first := route(cluster, cluster.hosts[gateway])):
        # Not ProxyJump, which could not be given the gateway's key.
        program, *rest = (word.replace("%", "%%") for word in first.ssh_command())
        return Route(
            address,
            ssh.user,
            ssh.port,
            key,
            ("-o", f"ProxyCommand={program} -W '[%h]:%p' {shlex.join(rest)}"),
        )
    # The jump host may be one of the cluster's own, and ssh refuses to jump through a host to
    # itself.
    is_the_jump = ssh.jump and re.fullmatch(
        rf"([^,]*@)?\[?{re.escape(address)}]?(:{ssh.port or 22})?", ssh.jump
    )
    jump = ("-o", f"ProxyJump={ssh.jump}") if ssh.jump and not is_the_jump else ()
    return Route(address, ssh.user, ssh.port, key, jump)
