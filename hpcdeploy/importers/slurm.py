"""A site from its slurm.conf and the files beside it."""

import re
from pathlib import Path
from typing import Any

from hpcdeploy.base.hostlist import brief, natural
from hpcdeploy.base.problems import BadInput
from hpcdeploy.importers import racks, reach
from hpcdeploy.importers.site import Node, Site, SlurmSource, as_name, is_host
from hpcdeploy.importers.slurm_files import name_needed_file, read_side_files
from hpcdeploy.importers.slurm_includes import Files, LocalFiles, Reader
from hpcdeploy.importers.slurm_nodes import Nodes
from hpcdeploy.importers.slurm_partitions import Partitions
from hpcdeploy.importers.slurm_settings import carried, is_secret, oldest_slurm
from hpcdeploy.schedulers.slurm.syntax import Record, Table, Value, records
from hpcdeploy.spec.text import Place, read_text
from hpcdeploy.spec.topology import spans_hosts
from hpcdeploy.spec.values import UNKNOWN_GPU

# hpcdeploy gives these a value of its own, which would change how the site behaves.
_LEFT_TO_SLURM = (
    "MpiDefault",
    "ProctrackType",
    "PropagateResourceLimitsExcept",
    "ReconfigFlags",
    "ReturnToService",
    # Their defaults depend on the release and on each other, so only Slurm can fill them in.
    "SelectType",
    "SelectTypeParameters",
    "SlurmctldSyslogDebug",
    "SlurmdSyslogDebug",
    "TaskPlugin",
)
_NO_SUCH_LINE = {
    "downnodes": "Set the state with `scontrol update`.",
    "frontendname": "Do without it.",
}


def from_slurm(path: Path) -> Site:
    conf = path / "slurm.conf" if path.is_dir() else path
    site = read_site(LocalFiles(), str(conf), read_text(conf))
    site.comments = [
        f"Imported from {conf.name}. `hpcdeploy validate` checks the hosts against it."
    ]
    site.comments.append(
        "Slurm does not know the hosts' system: add `os` before anything is managed."
    )
    reach.guess_networks(site)
    racks.declare_blocks(site)
    if unknown := [
        n.name for n in site.nodes.values() if any(g.model == UNKNOWN_GPU for g in n.gpus)
    ]:
        site.guesses.append(
            f"{brief(unknown)}: `model: unknown`, since Gres names no single model."
        )
    if split := [n.name for n in site.nodes.values() if any(g.mig for g in n.gpus)]:
        site.guesses.append(
            f"{brief(split)}: the fewest GPUs that hold its MIG instances. `--discover` sees them."
        )
    if sized := [n.name for n in site.nodes.values() if n.memory]:
        site.guesses.append(
            f"{brief(sized)}: `memory` comes from RealMemory, which may be less than is installed."
        )
    if not any(node.addresses for node in site.nodes.values() if "controller" not in node.roles):
        # Names resolve at such a site, and they are what the admin's ssh knows the hosts by.
        for node in site.nodes.values():
            node.target = None if node.addresses else node.target
    return site


def read_site(files: Files, conf: str, text: str, version: str | None = None) -> Site:
    return _Import(Reader(files, conf, Site("cluster", []), version or oldest_slurm())).run(text)


class _Import:
    def __init__(self, reader: Reader) -> None:
        self._reader, self._site = reader, reader.site
        self._place = Place(reader.files.label(reader.conf))
        self._nodes = Nodes(reader)
        self._partitions = Partitions(reader, self._nodes)
        self._values: Table = {}
        self._controllers: list[Value] = []

    def run(self, text: str) -> Site:
        secret = None
        for record in records(self._reader.lines(self._reader.conf, text)):
            # What follows a password on its line may be the rest of it.
            if record.head.place != secret:
                self._read(record)
            if is_secret(record.head.key, record.head.text):
                secret = record.head.place
        texts = {key: value.text for key, value in self._values.items()}
        self._site.slurm_source = SlurmSource(self._place, texts)
        name = self._values.pop("clustername", None)
        if not (
            name or self._controllers or "controlmachine" in self._values or self._nodes.places
        ):
            message = (
                "This is not a slurm.conf: it has no ClusterName, no SlurmctldHost and no nodes."
            )
            raise BadInput(
                self._place._replace(line=1).problem(
                    "invalid", message, "Give the site's slurm.conf."
                )
            )
        self._site.name = as_name(name.text if name else "", "cluster")
        if not name:
            self._site.guesses.append("The name `cluster`, since the file has no ClusterName.")
        elif name.text != self._site.name:
            self._site.drop(name.place, "ClusterName", "it cannot name a cluster", "Check `name`.")
        self._add_controllers()
        partitions = self._partitions.resolve()
        read_side_files(self._reader, self._nodes)
        self._site.keys["scheduler"] = {
            "kind": "slurm",
            "cgroups": self._cgroups(),
            "partitions": partitions,
            "settings": self._settings(partitions),
        }
        return self._site

    def _read(self, record: Record) -> None:
        key, text, place = record.head
        if record.kind == "nodename":
            self._nodes.add(record)
        elif record.kind == "partitionname":
            self._partitions.add(record)
        elif record.kind == "nodeset":
            self._partitions.add_set(record)
        elif record.kind == "slurmctldhost":
            self._controllers.append(record.head)
        elif remedy := _NO_SUCH_LINE.get(record.kind):
            self._site.drop(
                place, f"{key}={text[:80]}", "the cluster file has no such line", remedy
            )
        else:
            if (before := self._values.get(record.kind)) and before.text != text:
                why = f"line {place.line} sets it again, and `settings` holds one value"
                self._site.drop(before.place, f"The first {key}", why, "Keep one.")
            self._values[record.kind] = record.head

    def _add_controllers(self) -> None:
        has_new_style = bool(self._controllers)
        for host_key, address_key in (
            ("controlmachine", "controladdr"),
            ("backupcontroller", "backupaddr"),
        ):
            address = self._values.pop(address_key, None)
            host = self._values.pop(host_key, None)
            if host and has_new_style:
                why = "Slurm ignores it where there is a SlurmctldHost"
                self._site.drop(host.place, host.key, why, "Remove it.")
            elif host:
                self._controllers.append(
                    host._replace(text=f"{host.text}({address.text})" if address else host.text)
                )
        found: list[Node] = []
        for value in self._controllers:
            parts = re.fullmatch(r"([^(),]+)[^()]*(?:\((.*)\))?", value.text)
            if not parts or not is_host(parts[1]):
                self._site.drop(
                    value.place,
                    value.key,
                    "it names no host",
                    "Give a group the role `controller`.",
                )
            elif (node := self._controller(parts[1], parts[2])) not in found:
                found.append(node)
            if parts and "," in (names := value.text.partition("(")[0]):
                what = f"All but the first host of {value.key}={names[:80]}"
                remedy = "Give the others the role `controller`, if they are backups."
                self._site.drop(value.place, what, "a controller is one host", remedy)
        if [node.name for node in found] != sorted((node.name for node in found), key=natural):
            what, why = (
                f"That {found[0].name} is the primary controller",
                "hpcdeploy orders controllers by name",
            )
            self._site.drop(
                self._controllers[0].place,
                what,
                why,
                "Leave `scheduler` unmanaged, or accept that order.",
            )
        if not found:
            remedy = "Add a group with the role `controller` before `scheduler` is managed."
            self._site.warn(self._place, "no-controller", "The file names no controller.", remedy)

    def _controller(self, name: str, address: str | None) -> Node:
        """A compute node, under any of its names, or else a new host."""
        short = reach.short_name(name)
        node = self._site.nodes.get(name) or next(
            (
                n
                for n in self._site.nodes.values()
                if short
                in (
                    reach.short_name(n.name),
                    reach.short_name(n.own_settings.get("NodeHostname", "")),
                )
            ),
            None,
        )
        if not node:
            name = (
                address
                if address and is_host(address) and reach.short_name(address) == short
                else name
            )
            node = self._site.nodes[name] = Node(name)
        node.roles.add("controller")
        if address and not node.target and (is_host(address) or reach.address_of(address)):
            node.target = address
        return node

    def _cgroups(self) -> bool | None:
        """Without a cgroup.conf they confine nothing, and hpcdeploy is not to write one."""
        if "cgroup.conf" in self._site.files:
            return None
        if (plugin := self._values.get("taskplugin")) and "cgroup" in plugin.text:
            message = "There is no cgroup.conf, so task/cgroup confines nothing."
            self._site.warn(
                plugin.place, "no-file", message, "If the site has one, copy it beside slurm.conf."
            )
        return False

    def _settings(self, partitions: dict[str, dict[str, Any]]) -> dict[str, str]:
        site, values = self._site, self._values
        if (user := values.pop("slurmuser", None)) and user.text != "slurm":
            why = "hpcdeploy runs Slurm as `slurm`"
            site.drop(
                user.place,
                f"SlurmUser={user.text[:80]}",
                why,
                "Give that user Slurm's folders before adopting.",
            )
        with_gpus = next((name for name in self._nodes.places if site.nodes[name].gpus), None)
        if with_gpus and "gpu" not in (
            values["grestypes"].text.lower().split(",") if "grestypes" in values else ()
        ):
            message = "Nodes have GPUs, and GresTypes does not list gpu, so Slurm hands none out."
            site.warn(self._nodes.places[with_gpus], "inconsistent", message, "Add GresTypes=gpu.")
        if kept := values.get("suspendexcnodes"):
            self._check_kept_awake(kept)
        settings = carried(self._reader, "cluster", values.values())
        for key, text in settings.items():
            name_needed_file(self._reader, key, text, values[key.lower()].place)
        given = {key.lower() for key in settings}
        unset = [key for key in _LEFT_TO_SLURM if key.lower() not in given]
        compute = [node for node in site.nodes.values() if "compute" in node.roles]
        if partitions and not any(key.startswith("defmemper") for key in given):
            unset.append("DefMemPerCPU")
        if partitions and with_gpus and "defcpupergpu" not in given:
            unset.append("DefCpuPerGPU")
        in_racks = any(spans_hosts(gpus.model) for node in compute for gpus in node.gpus)
        if in_racks and "switchtype" not in given:
            unset.append("SwitchType")
        return settings | dict.fromkeys(unset, "")

    def _check_kept_awake(self, kept: Value) -> None:
        """SuspendExcNodes may name only what Slurm will still know."""
        site = self._site
        names = set(self._reader.names(re.sub(":[0-9]+", "", kept.text), kept.place))
        if names & site.sets.keys():
            why = "node sets become `sets`, which Slurm does not see"
            site.drop(kept.place, f"The node set in {kept.key}", why, "Name its nodes there.")
        if logins := [n for n in names & site.nodes.keys() if "compute" not in site.nodes[n].roles]:
            message = f"{kept.key} names {brief(logins)}, which is no compute node here."
            site.warn(kept.place, "inconsistent", message, "Take it out of the list.")
