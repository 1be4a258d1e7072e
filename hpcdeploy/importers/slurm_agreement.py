"""Whether gres.conf and topology.conf agree with slurm.conf, and with themselves."""

import re
from collections import Counter

from hpcdeploy.base.hostlist import brief
from hpcdeploy.importers.gpu_kinds import is_foreign, say_foreign
from hpcdeploy.importers.site import Node
from hpcdeploy.importers.slurm_includes import Reader
from hpcdeploy.importers.slurm_nodes import Nodes, gpu_counts, model_of
from hpcdeploy.schedulers.slurm.syntax import Line, Table, table
from hpcdeploy.spec.text import Place
from hpcdeploy.spec.values import UNKNOWN_GPU

# A GPU's type and device file.
_Device = tuple[str, str]


def check_gres(reader: Reader, nodes: Nodes, lines: list[Line] | None) -> bool:
    """Checks gres.conf. Says whether it holds more than hpcdeploy would write from `gpus`."""
    site = reader.site
    if lines is None:
        _leave_out_foreign(reader, nodes, {}, {})
        if with_gpus := [name for name in nodes.places if site.nodes[name].gpus]:
            message = (
                f"There is no gres.conf, so the GPUs of {brief(with_gpus)} are taken to be "
                "/dev/nvidia0 and up."
            )
            site.warn(
                nodes.places[with_gpus[0]],
                "no-file",
                message,
                "If the site has one, copy it beside slurm.conf.",
            )
        return False
    _check_repeats(reader, [table(line.pairs) for line in lines])
    shared: list[_Device] = []
    own: dict[str, list[_Device]] = {}
    places: dict[str, Place] = {}
    # By node. "" is every node.
    detectors: dict[str, str] = {}
    says_more = detects = False
    for line in lines:
        values = {key: value.text for key, value in table(line.pairs).items()}
        is_gpu = values.get("name", "").lower() == "gpu"
        says_more |= not is_gpu or bool(values.keys() - {"nodename", "name", "type", "file"})
        detects |= values.get("autodetect", "off").lower() != "off"
        files = (
            reader.names(values.get("file") or values.get("files", ""), line.place)
            if is_gpu
            else []
        )
        count = int(values["count"]) if re.fullmatch("[0-9]{1,3}", values.get("count", "")) else 1
        devices = (
            [(values.get("type", ""), file) for file in files or [""] * count] if is_gpu else []
        )
        if "nodename" not in values:
            shared += devices
            detectors |= {"": values["autodetect"]} if "autodetect" in values else {}
            continue
        names = reader.names(values["nodename"], line.place)
        reader.count(len(names) * len(devices), line.place)
        if strangers := [name for name in names if name not in nodes.places]:
            site.warn(
                line.place,
                "inconsistent",
                f"slurm.conf has no node {brief(strangers)}.",
                "Remove it here.",
            )
        for name in names:
            own.setdefault(name, []).extend(devices)
            places.setdefault(name, line.place)
        detectors |= dict.fromkeys(names, values["autodetect"]) if "autodetect" in values else {}
    differing: dict[tuple[int, int], list[str]] = {}
    for name in nodes.places:
        node = site.nodes[name]
        devices = own.get(name, []) + (shared if node.gpus else [])
        reader.count(len(devices), nodes.places[name])
        kinds = [gpus.type or "" for gpus in node.gpus for _ in range(gpus.number)]
        says_more |= devices != [(kind, f"/dev/nvidia{index}") for index, kind in enumerate(kinds)]
        declared, found = gpu_counts(nodes.gres.get(name, "")), Counter(kind for kind, _ in devices)
        fits = found.total() == sum(declared.values()) and all(
            found[k] == n for k, n in declared.items() if k
        )
        if not fits and (devices or not detects):
            differing.setdefault((sum(declared.values()), found.total()), []).append(name)
        elif len(found) == 1:
            _learn_model(node, next(iter(found)))
    for (in_conf, in_gres), names in differing.items():
        what = (
            f"{in_conf} GPUs in slurm.conf and {in_gres}"
            if in_conf != in_gres
            else "other types of GPU"
        )
        message = f"{brief(names)} has {what} in gres.conf. `gpus` follows slurm.conf."
        site.warn(
            places.get(names[0], nodes.places[names[0]]),
            "inconsistent",
            message,
            "Make the two agree.",
        )
    return _leave_out_foreign(reader, nodes, own | {"": shared}, detectors) or says_more


def _leave_out_foreign(
    reader: Reader, nodes: Nodes, devices: dict[str, list[_Device]], detectors: dict[str, str]
) -> bool:
    """Slurm goes on handing out other makers' GPUs. Says whether there are any."""
    foreign = []
    for name, gres in nodes.gres.items():
        node, detector = reader.site.nodes[name], detectors.get(name, detectors.get("", ""))
        listed = devices.get(name, []) + devices.get("", [])
        kept = []
        for gpus in node.gpus:
            own = [device for device in listed if gpus.type in (None, device[0])]
            if not any(is_foreign(*one, detector) for one in own or [(gpus.type or "", "")]):
                kept.append(gpus)
        if len(kept) < len(node.gpus):
            node.gpus, node.settings = tuple(kept), node.settings | {"Gres": gres}
            foreign.append(name)
    say_foreign(reader.site, foreign)
    return bool(foreign)


def _check_repeats(reader: Reader, tables: list[Table]) -> None:
    """What slurmd dies of, by the rules in Slurm's gres.c, among the lines that one node gets."""
    # For each resource and node: whether its first line has a File and a Type. "" is every node.
    forms: dict[str, dict[str, tuple[bool, bool]]] = {}
    for values in tables:
        if not (name := values.get("name")):
            continue
        form = bool(values.keys() & {"file", "files", "multiplefiles"}), "type" in values
        seen = forms.setdefault(name.text.lower(), {})
        if "nodename" in values:
            hosts = reader.names(values["nodename"].text, name.place)
            before = {seen[host] for host in ("", *hosts) if host in seen}
        else:
            hosts, before = [""], set(seen.values())
            reader.count(len(seen), name.place)
        seen |= dict.fromkeys(hosts, form)
        lines = f"A node has several lines with Name={name.text[:80]}"
        if before - {form}:
            message = f"{lines}, and only some have a File or a Type. slurmd stops at that."
            reader.site.warn(name.place, "inconsistent", message, "Give them to all, or to none.")
        elif before and not any(form):
            message = f"{lines} repeated without File or Type. slurmd stops at such duplicates."
            remedy = "Keep one, with a Count, or give each its File."
            reader.site.warn(name.place, "inconsistent", message, remedy)


def _learn_model(node: Node, kind: str) -> None:
    if len(node.gpus) == 1 and node.gpus[0].model == UNKNOWN_GPU and not node.gpus[0].mig:
        node.gpus = (node.gpus[0]._replace(model=model_of(kind)),)


def check_topology(reader: Reader, nodes: Nodes, lines: list[Line]) -> None:
    tables = [table(line.pairs) for line in lines]
    switches = {values["switchname"].text for values in tables if "switchname" in values}
    placed: set[str] = set()
    for values in tables:
        for key, known, what in (
            ("nodes", nodes.places, "slurm.conf has no node"),
            ("switches", switches, "There is no switch"),
        ):
            if not (value := values.get(key)):
                continue
            names = reader.names(value.text, value.place)
            if key == "nodes" and "blockname" in values:
                own = [name for name in names if name in known and name not in placed]
                reader.site.blocks.append(own)
            placed.update(names if key == "nodes" else ())
            if strangers := [name for name in names if name not in known]:
                reader.site.warn(
                    value.place, "inconsistent", f"{what} {brief(strangers)}.", "Remove it here."
                )
    if placed and (loose := [name for name in nodes.places if name not in placed]):
        place = lines[0].place._replace(line=None)
        where, what = ("in", "block") if reader.site.blocks else ("on", "switch")
        reader.site.warn(
            place, "inconsistent", f"{brief(loose)} is {where} no {what}.", f"Add it to its {what}."
        )
