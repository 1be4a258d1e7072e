"""PartitionName and NodeSet lines.

They may stand before the nodes that they name, so they are resolved last.
"""

import re
from typing import Any

from hpcdeploy.base.durations import clock
from hpcdeploy.base.hostlist import brief
from hpcdeploy.importers.site import Selection
from hpcdeploy.importers.slurm_includes import Reader
from hpcdeploy.importers.slurm_nodes import Nodes
from hpcdeploy.importers.slurm_settings import carried
from hpcdeploy.schedulers.slurm.syntax import Record, Table, Value
from hpcdeploy.spec import values as v
from hpcdeploy.spec.text import Place

_YES = ("yes", "up", "true", "1")


class Partitions:
    def __init__(self, reader: Reader, nodes: Nodes) -> None:
        self._reader, self._site, self._nodes = reader, reader.site, nodes
        self._partitions: dict[str, tuple[Table, Place]] = {}
        self._set_lines: dict[str, tuple[Table, Place]] = {}
        self._sets: dict[str, frozenset[str]] = {}

    def add(self, record: Record) -> None:
        _, name, place = record.head
        if name in self._partitions:
            message = f"The partition {name} is defined again. The last definition is kept."
            self._site.warn(place, "inconsistent", message, "Remove one.")
        self._partitions[name] = record.values, place

    def add_set(self, record: Record) -> None:
        self._set_lines[record.head.text] = record.values, record.head.place

    def resolve(self) -> dict[str, dict[str, Any]]:
        """The value of `scheduler.partitions`. Node sets become the site's sets."""
        for name, (values, place) in self._set_lines.items():
            self._resolve_set(name, values, place)
        partitions = {}
        for name, (values, place) in self._partitions.items():
            selection = self._selection(values.pop("nodes", None))
            if not re.fullmatch(v.NAME, name):
                self._site.drop(
                    place, f"The partition {name[:80]}", "its name cannot be used", "Rename it."
                )
            elif not selection.hosts:
                remedy = "Add it when it has some."
                self._site.drop(place, f"The partition {name}", "it has no nodes", remedy, name)
            else:
                # In a partition only compute hosts count.
                selection.sets = (
                    ("all",) if len(selection.hosts) == len(self._nodes.places) else selection.sets
                )
                partitions[name] = self._partition(values, selection)
        self._one_default(partitions)
        self._look_for_gaps(partitions)
        return partitions

    def _resolve_set(self, name: str, values: Table, place: Place) -> None:
        hosts = self._selection(values.get("nodes")).hosts
        if feature := values.get("feature"):
            hosts |= self._nodes.with_feature.get(feature.text, set())
            self._reader.count(len(hosts), place)
        self._sets[name] = hosts
        if hosts and re.fullmatch(v.NAME, name) and name != "all" and name not in self._site.nodes:
            self._site.sets[name] = Selection(hosts)
        else:
            why = "its name cannot be used" if hosts else "it has no nodes"
            self._site.drop(
                place,
                f"The node set {name[:80]}",
                why,
                "Partitions that use it name its nodes instead.",
            )

    def _selection(self, value: Value | None) -> Selection:
        hosts: set[str] = set()
        sets, unknown = [], []
        for name in dict.fromkeys(self._reader.names(value.text, value.place)) if value else ():
            members = self._nodes.places.keys() if name.upper() == "ALL" else self._sets.get(name)
            if members is not None and value:
                self._reader.count(len(members), value.place)
                hosts.update(members)
                if name in self._site.sets:
                    sets.append(name)
            elif name in self._nodes.places:
                hosts.add(name)
            else:
                unknown.append(name)
        if unknown and value:
            message = f"No NodeName line defines {brief(unknown)}, which is left out."
            self._site.warn(
                value.place, "inconsistent", message, "Define it, or take it out of the list."
            )
        return Selection(frozenset(hosts), tuple(sets))

    def _partition(self, values: Table, selection: Selection) -> dict[str, Any]:
        default = values.pop("default").text.lower() in _YES if "default" in values else False
        limit = _time_limit(values["maxtime"].text) if "maxtime" in values else None
        if limit:
            del values["maxtime"]
        elif bad := values.get("maxtime"):
            self._site.warn(
                bad.place,
                "inconsistent",
                f"MaxTime={bad.text[:80]} is no time limit.",
                "Correct it.",
            )
        settings = carried(self._reader, "partition", values.values())
        return {
            "nodes": selection,
            "max_time": limit,
            "default": default or None,
            "settings": settings,
        }

    def _one_default(self, partitions: dict[str, dict[str, Any]]) -> None:
        defaults = [name for name, partition in partitions.items() if partition["default"]]
        for name in defaults[:-1]:
            partitions[name]["default"] = None
            message = (
                f"{name} and {defaults[-1]} are both the default partition. "
                "As in Slurm, the last one is."
            )
            self._site.warn(self._partitions[name][1], "inconsistent", message, "Keep one.")
        if len(partitions) == 1 and not defaults:
            # hpcdeploy would make the only partition the default.
            next(iter(partitions.values()))["settings"]["Default"] = "NO"

    def _look_for_gaps(self, partitions: dict[str, dict[str, Any]]) -> None:
        queued = frozenset().union(*(partition["nodes"].hosts for partition in partitions.values()))
        if queued:
            self._nodes.make_logins(queued)
        unused = (name for name in self._nodes.places if name not in queued)
        if idle := [name for name in unused if "compute" in self._site.nodes[name].roles]:
            message = f"{brief(idle)} is in no partition, so no job runs there."
            remedy = (
                "Add it to one."
                if partitions
                else "Add one; without any, hpcdeploy assumes `batch`, with all nodes."
            )
            self._site.warn(self._nodes.places[idle[0]], "inconsistent", message, remedy)
        for name, partition in partitions.items():
            if "gpu" in name.lower() and not any(
                self._site.nodes[host].gpus for host in partition["nodes"].hosts
            ):
                message = f"No node of the partition {name} has a GPU in its Gres."
                self._site.warn(
                    self._partitions[name][1],
                    "inconsistent",
                    message,
                    "If they have GPUs, add `gpus`.",
                    f"partition {name}",
                )


def _time_limit(text: str) -> str | None:
    """In a form with one meaning. To Slurm a bare number is minutes."""
    if text.lower() in ("infinite", "unlimited", "-1"):
        return "unlimited"
    try:
        return (
            clock(v.duration(f"{text}m" if text.isdigit() else text))
            if re.fullmatch("[0-9:-]{1,14}", text)
            else None
        )
    except ValueError:
        return None
