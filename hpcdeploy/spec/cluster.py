"""A cluster file with its ranges, selectors and overrides resolved to hosts."""

import contextlib
import os
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from hpcdeploy import catalog
from hpcdeploy.base import hostlist
from hpcdeploy.base.suggest import suggest
from hpcdeploy.spec.document import Document
from hpcdeploy.spec.models import ClusterFile
from hpcdeploy.spec.models.base import Arch, Role, Section
from hpcdeploy.spec.models.hosts import NodeGroup, Ssh
from hpcdeploy.spec.models.scheduler import Partition
from hpcdeploy.spec.values import IPAddress, Numbered

if TYPE_CHECKING:
    from hpcdeploy.agent.schedulers.interface import Scheduler

LAB_DEFAULT = "debian-13"

_HEALTH_INTERVAL = 300


class Group:
    """A node group, with what it inherits from the cluster."""

    def __init__(self, name: str, file: ClusterFile, lab: bool) -> None:
        self.name = name
        self.spec: NodeGroup = file.nodes[name]
        self.arch: Arch = self.spec.arch or file.arch
        self.declared_system = catalog.systems().get(self.spec.os or file.os or "")
        self.system = self.declared_system
        if lab:
            self.system = (self.system or catalog.systems()[LAB_DEFAULT]).in_the_lab()
        own = self.spec.ssh
        self.ssh: Ssh = file.ssh.model_copy(
            update={key: getattr(own, key) for key in own.model_fields_set} if own else {}
        )
        self.ssh_network = self.ssh.network or (
            next(iter(file.networks)) if len(file.networks) == 1 else None
        )
        allowed = file.manage if self.spec.manage is None else self.spec.manage
        self.manage = frozenset(
            s for s in allowed if file.become or s in ("environments", "images")
        )
        self.managed_scratch = self.spec.scratch if "storage" in self.manage else None
        has_scheduler = file.scheduler is not None and file.scheduler.kind != "none"
        installing = {
            "base": True,
            "scheduler": has_scheduler,
            "network": any(n.kind != "ethernet" for n in file.networks.values()),
            "storage": self.spec.scratch_device
            or any(store.kind != "external" for store in file.storage.values()),
            "users": file.directory,
            "nvidia": file.nvidia and self.spec.gpus,
        }
        self.needs_packages = any(installing.get(section) for section in self.manage)


class Host:
    def __init__(self, name: str, group: Group) -> None:
        self.name = name
        self.group = group
        self.addresses = {
            network: address
            for network, rule in sorted(group.spec.addresses.items())
            if (address := _address(name, rule))
        }

    @property
    def ssh_address(self) -> IPAddress | None:
        return self.addresses.get(self.group.ssh_network or "")

    @property
    def bmc_address(self) -> IPAddress | None:
        bmc = self.group.spec.bmc
        return _address(self.name, bmc.address) if bmc else None

    def has(self, *roles: Role) -> bool:
        return any(role in self.group.spec.roles for role in roles)

    def manages(self, section: Section) -> bool:
        return section in self.group.manage


def _address(host: str, rule: IPAddress | Numbered | dict[str, IPAddress]) -> IPAddress | None:
    if isinstance(rule, dict):
        return rule.get(host)
    if not isinstance(rule, Numbered):
        return rule
    if number := re.search(r"[0-9]+$", host.partition(".")[0]):
        with contextlib.suppress(ValueError):
            return rule.base + int(number[0])
    return None


class Mounts(tuple[tuple[str, str], ...]):
    """The path and the name of each shared storage on a host, the innermost first."""

    def storage_of(self, path: str) -> str | None:
        return next((name for mount, name in self if f"{path}/".startswith(f"{mount}/")), None)


class Cluster:
    """Everything is in name order, so that the order of keys in the file means nothing."""

    def __init__(self, spec: ClusterFile, document: Document, lab: bool = False) -> None:
        self.spec = spec
        self.name = spec.name
        self.document = document
        self.folder = document.path.absolute().parent.resolve()
        self.connection = "lab" if lab else spec.connection
        self.groups = {
            name: Group(name, spec, self.connection == "lab") for name in sorted(spec.nodes)
        }
        hosts = {
            name: Host(name, group) for group in self.groups.values() for name in group.spec.hosts
        }
        self.hosts = {name: hosts[name] for name in sorted(hosts, key=hostlist.natural)}
        self._order = {name: index for index, name in enumerate(self.hosts)}
        self._sets: dict[str, frozenset[str]] = {}

    def local_path(self, path: str) -> Path:
        """A path on the admin's machine, as the cluster file gives it."""
        return self.folder / os.path.expanduser(path)

    def has_file(self, path: str) -> bool:
        return os.path.isfile(self.local_path(path))

    @cached_property
    def prefix(self) -> str:
        return os.path.normpath(self.local_path(self.spec.software.prefix))

    def select(self, terms: Iterable[str]) -> list[Host]:
        """The hosts that a selector names. Raises ValueError for a name that is not known."""
        return [self.hosts[name] for name in sorted(self.names(terms), key=self._order.__getitem__)]

    def names(self, terms: Iterable[str], within: tuple[str, ...] = ()) -> frozenset[str]:
        names: set[str] = set()
        for term in terms:
            if term == "all":
                names.update(self.hosts)
            elif term in self.groups:
                names.update(self.groups[term].spec.hosts)
            elif term in within or len(within) > 32:
                raise ValueError(
                    f"The set {term!r} includes itself, or sets nest too deep. "
                    "List its groups or hosts."
                )
            elif term in self.spec.sets:
                if term not in self._sets:
                    self._sets[term] = self.names(self.spec.sets[term], (*within, term))
                names.update(self._sets[term])
            else:
                listed = hostlist.expand(term)
                if unknown := [name for name in listed if name not in self.hosts]:
                    remedy = suggest(unknown[0], [*self.groups, *self.spec.sets, "all"])
                    raise ValueError(
                        f"No node group, set or host is named {hostlist.brief(unknown)}. {remedy}"
                    )
                names.update(listed)
        return frozenset(names)

    def with_role(self, *roles: Role) -> list[Host]:
        if roles not in self._by_roles:
            self._by_roles[roles] = [host for host in self.hosts.values() if host.has(*roles)]
        return list(self._by_roles[roles])

    @cached_property
    def _by_roles(self) -> dict[tuple[Role, ...], list[Host]]:
        return {}

    def is_retired(self, host: Host) -> bool:
        """Whether it has no role and serves nothing, so that no user has an account there."""
        if host.group.spec.roles or (
            self.spec.monitoring and self.spec.monitoring.server == host.name
        ):
            return False
        return all(store.server != host.name for store in self.spec.storage.values())

    @cached_property
    def controller(self) -> Host | None:
        return next(iter(self.with_role("controller")), None)

    @property
    def scheduler(self) -> str:
        return self.spec.scheduler.kind if self.spec.scheduler else "none"

    @property
    def queue(self) -> "Scheduler | None":
        """The scheduler's commands, if there is one."""
        # Imported late, because `lint` has no use for them.
        from hpcdeploy.agent.schedulers.kinds import SCHEDULERS

        return SCHEDULERS.get(self.scheduler)

    @cached_property
    def health_interval(self) -> int:
        """The seconds between a node's checks of itself. 0 where there is no healing."""
        if not self.spec.scheduler or self.scheduler != "slurm":
            return 0
        given = self.spec.scheduler.health_check
        if given is not None:
            return 0 if given == "off" else given
        # Slurm would drain a node that lacks the prolog.
        is_ours = all(host.manages("scheduler") for host in self.with_role("controller", "compute"))
        return _HEALTH_INTERVAL if is_ours else 0

    @cached_property
    def healed_nodes(self) -> tuple[str, ...]:
        nodes = self.with_role("compute") if self.health_interval else []
        return tuple(host.name for host in nodes if host.manages("scheduler"))

    @cached_property
    def partitions(self) -> dict[str, Partition]:
        if not self.spec.scheduler or self.scheduler == "none":
            return {}
        return dict(sorted(self.spec.scheduler.partitions.items())) or {
            "batch": Partition.model_construct()
        }

    @property
    def default_partition(self) -> str | None:
        """The one that is marked so, or the only one."""
        return next(
            (name for name, p in self.partitions.items() if p.default or len(self.partitions) == 1),
            None,
        )

    def partition_hosts(self, name: str) -> list[Host]:
        return [host for host in self.select(self.partitions[name].nodes) if host.has("compute")]

    def environment_hosts(self, name: str) -> list[Host]:
        nodes = self.spec.environments[name].nodes
        return self.select(nodes) if nodes else self.with_role("controller", "login", "compute")

    @cached_property
    def _mounts(self) -> list[tuple[str, str, frozenset[str]]]:
        # The deepest first. A volume that is exported at its own path counts as the export.
        stores = sorted(
            self.spec.storage.items(), key=lambda item: (item[1].path, item[1].kind != "iscsi")
        )
        return [(store.path, name, self.names(store.nodes)) for name, store in reversed(stores)]

    def mounts_of(self, host: Host) -> Mounts:
        return Mounts((path, name) for path, name, hosts in self._mounts if host.name in hosts)

    def storage_of(self, host: Host, path: str) -> str | None:
        """The name of the shared storage that holds `path` on this host."""
        return self.mounts_of(host).storage_of(path)


def groups_of(hosts: Iterable[Host]) -> list[Group]:
    return list(dict.fromkeys(host.group for host in hosts))
