"""Imports as `init` does, and reads a slurm.conf with none of the importer's code."""

import re
import shlex
from pathlib import Path

from ClusterShell.NodeSet import NodeSet

from hpcdeploy.importers import writer
from hpcdeploy.schedulers.slurm import conf as slurm_conf
from hpcdeploy.spec import loader
from tests.support import SAMPLES

SLURM_SAMPLES = ["awkward", "netframe", "uco-buddy", "tara"]


def written(site, folder):
    """The cluster that the site's file describes. Loading it is what `lint` does."""
    (folder / "side").mkdir(exist_ok=True)
    for name, text in site.files.items():
        (folder / "side" / name).write_text(text)
    (folder / "cluster.yaml").write_text(writer.cluster_file(site, "side"))
    return loader.load(folder / "cluster.yaml")[0]


def rendered(cluster):
    """The files that Slurm would get."""
    shipped = {
        name: cluster.local_path(path).read_text()
        for name, path in cluster.spec.scheduler.files.items()
    }
    return slurm_conf.files(cluster) | shipped


def said(site, code=None):
    return "\n".join(str(problem) for problem in site.problems if code in (None, problem.code))


def slurm_sample(name, scratch):
    """The folder of a sample. One of them is recorded under other file names."""
    if name != "tara":
        return SAMPLES / "sites/slurm" / name
    (scratch / name).mkdir()
    for file in ("slurm.conf", "topology.conf"):
        (scratch / name / file).symlink_to(SAMPLES / f"recorded/slurm-conf/tara-testbed.{file}")
    return scratch / name


def meaning(text, folder=None):
    """Each node's keys, each partition's keys, and the other keys, all in lower case."""
    text = re.sub(r"(?im)^include (\S+)", lambda m: (folder / Path(m[1]).name).read_text(), text)
    text = re.sub(r"\s*=[ \t]*", "=", re.sub(r"\\\s*\n", "", re.sub(r"(?<!\\)#.*", "", text)))
    found = {"nodename": {}, "partitionname": {}, "nodeset": {}}
    defaults, settings = {kind: {} for kind in found}, {}
    for line in filter(str.strip, text.splitlines()):
        (kind, name), *pairs = [
            (key.lower(), v) for key, _, v in (w.partition("=") for w in shlex.split(line))
        ]
        if kind not in found:
            settings |= dict([(kind, name), *pairs])
        elif name.lower() == "default":
            defaults[kind] |= pairs
        else:
            for each in NodeSet(name) if kind == "nodename" else [name]:
                found[kind][each] = defaults[kind] | dict(pairs)
    nodes, partitions, sets = found.values()
    for keys in nodes.values():
        if sockets := keys.pop("socketsperboard", None):
            keys["sockets"] = str(int(sockets) * int(keys.get("boards", 1)))
        keys.setdefault("boards", "1")
        keys.setdefault("threadspercore", "1")
        product = (
            int(keys.get("sockets", 1))
            * int(keys.get("corespersocket", 1))
            * int(keys["threadspercore"])
        )
        keys.setdefault("cpus", str(product))
    for keys in partitions.values():
        feature = sets.get(keys["nodes"], {}).get("feature")
        chosen = [
            name
            for name, node in nodes.items()
            if not feature or feature in node.get("features", "").split(",")
        ]
        keys["nodes"] = set(chosen if feature or keys["nodes"] == "ALL" else NodeSet(keys["nodes"]))
        keys["default"] = keys.get("default", "no").lower()
        keys["maxtime"] = _minutes(keys.get("maxtime", "infinite"))
    return nodes, partitions, settings


def _minutes(text):
    if text.lower() in ("infinite", "unlimited"):
        return None
    days, _, clock = text.rpartition("-")
    hours, minutes, _ = map(int, clock.split(":")) if ":" in clock else (0, int(clock), 0)
    return (int(days or 0) * 24 + hours) * 60 + minutes
