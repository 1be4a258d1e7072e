"""What it takes to get from one slurm.conf to another: a reconfigure, a restart, drained nodes or
an empty queue.
"""

import contextlib
from collections.abc import Collection
from dataclasses import dataclass, field

from hpcdeploy import catalog
from hpcdeploy.base import hostlist
from hpcdeploy.catalog import slurm as facts
from hpcdeploy.schedulers.interface import KEPT_FOR_JOBS
from hpcdeploy.schedulers.slurm import syntax


@dataclass
class Conf:
    """Keys are in lower case."""

    settings: dict[str, str] = field(default_factory=dict)
    nodes: dict[str, dict[str, str]] = field(default_factory=dict)
    partitions: set[str] = field(default_factory=set)


def _names(text: str) -> list[str]:
    # The file that is being replaced may be broken.
    with contextlib.suppress(ValueError):
        return hostlist.expand(text)
    return []


def _files(text: str) -> list[str]:
    with contextlib.suppress(ValueError):
        return hostlist.expand_words(text)
    return []


def closing_lines(old: str, names: Collection[str], nodes: Collection[str]) -> dict[str, str]:
    """Those partitions' lines, made to take no new job. Slurm cancels the jobs of one that is gone."""
    lines = {}
    for kind, head, _, values in syntax.records(syntax.lines(old, skip_broken=True)):
        if kind == "partitionname" and head.text in names:
            listed = values["nodes"].text if "nodes" in values else ""
            own = nodes if listed == "ALL" else [name for name in _names(listed) if name in nodes]
            pairs = {
                v.key: v.text for k, v in values.items() if k not in ("nodes", "state", "default")
            }
            pairs |= {
                "Nodes": ",".join(hostlist.ranges(sorted(own, key=hostlist.natural))),
                "State": "DRAIN",
            }
            words = (
                f'{key}="{text}"' if " " in text or not text else f"{key}={text}"
                for key, text in pairs.items()
            )
            lines[head.text] = f"PartitionName={head.text} {' '.join(words)}{KEPT_FOR_JOBS}"
    return lines


def read(text: str) -> Conf:
    conf, harmless = Conf(), facts.keys("harmless_on_nodes")
    for kind, head, _, values in syntax.records(syntax.lines(text, skip_broken=True)):
        if kind == "nodename":
            definition = {key: v.text for key, v in values.items() if key not in harmless}
            conf.nodes |= dict.fromkeys(_names(head.text), definition)
        elif kind == "partitionname":
            conf.partitions.add(head.text)
        elif kind == "slurmctldhost" and kind in conf.settings:
            conf.settings[kind] += f" {head.text}"
        else:
            conf.settings[kind] = head.text
    return conf


def changed(old: Conf, new: Conf, *classes: facts.KeyClass) -> list[str]:
    return sorted(
        key for key in facts.keys(*classes) if old.settings.get(key) != new.settings.get(key)
    )


def redefined(old: Conf, new: Conf, known: Collection[str]) -> frozenset[str]:
    """The nodes whose jobs would not survive. `known` are those that the running Slurm has."""
    everyone = bool(changed(old, new, "drain", "empty_queue"))
    names = {*old.nodes, *known}
    return frozenset(
        n for n in names if everyone or n not in new.nodes or old.nodes.get(n) != new.nodes[n]
    )


def other_devices(old: str, new: str, known: Collection[str]) -> frozenset[str]:
    """The nodes for which two versions of gres.conf differ."""

    def by_node(text: str) -> dict[str, list[dict[str, str]]]:
        found: dict[str, list[dict[str, str]]] = {name: [] for name in known}
        for line in syntax.lines(text, skip_broken=True):
            pairs = {value.key.lower(): value.text for value in line.pairs}
            names = _names(pairs.pop("nodename")) if "nodename" in pairs else known
            # A running job keeps its GPUs whatever these say.
            rest = {key: text for key, text in pairs.items() if key not in ("cores", "flags")}
            each = [rest | {"file": file} for file in _files(rest.get("file", ""))] or [rest]
            for name in names:
                found.get(name, []).extend(each)
        return found

    before, after = by_node(old), by_node(new)
    return frozenset(name for name in known if before[name] != after[name])


def read_only_at_start(conf: Conf, version: str, node: str | None = None) -> object:
    """What a daemon of that version does not take from a reconfigure: slurmctld, or the slurmd of
    `node`.
    """
    release = catalog.version(version)
    keys = facts.keys("empty_queue", "drain", "restart")
    keys |= facts.keys("restart_before_23_11") if release < (23, 11) else set()
    settings = sorted((key, value) for key, value in conf.settings.items() if key in keys)
    return settings, conf.nodes if release < (24, 11) else conf.nodes.get(node or "")


def takes_reconfigure(old: Conf, new: Conf, version: str) -> bool:
    same_start = read_only_at_start(old, version) == read_only_at_start(new, version)
    return same_start and not redefined(old, new, ())
