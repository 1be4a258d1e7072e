"""A host's GPUs, CPUs and memory, from the variables that inventories commonly have for them."""

import re
from collections.abc import Mapping
from typing import Any

from hpcdeploy.importers.gpu_kinds import PROFILE, is_foreign, split_gpus
from hpcdeploy.importers.site import Gpus, Layout, Node, as_name, size_text
from hpcdeploy.importers.slurm_nodes import gpu_counts, model_of
from hpcdeploy.spec.values import NAME, UNKNOWN_GPU

_PREFIX = "(?:slurm_|node_|host_|hw_)?"
_NAMES = {
    "gpus": "gpus|gpu_count|gpu_num|gpu_number|num_gpus?|n_?gpus?|gpus_per_node",
    "gpu_model": "gpu_type|gpu_model|gpu_name",
    "gres": "gres",
    "cpus": "v?cpus|cpu_count|cpu_num|num_cpus?|n_?cpus?|cpus_per_node|procs",
    "total_cores": "cores|cpu_cores|num_cores",
    "sockets": "sockets|cpu_sockets",
    "cores": "cores_?per_?socket",
    "threads": "threads_?per_?core",
    "memory": "(?:real_?)?(?:mem|memory|ram)(?:_total|_size)?(?:_[mg]i?b)?",
}
_VARIABLE = re.compile(
    _PREFIX + f"(?:{'|'.join(f'(?P<{what}>{names})' for what, names in _NAMES.items())})",
    re.IGNORECASE,
)
_SCALES = {"m": 2**20, "g": 2**30, "t": 2**40}
# A bare number up to this is GiB, and above it MiB.
_MOST_GIBIBYTES = 4095

# By what they say: the variable's name and its value.
_Found = dict[str, tuple[str, str]]


def has_gpus(variables: Mapping[str, Any]) -> bool:
    read(node := Node(""), variables)
    return bool(node.gpus)


def read(node: Node, variables: Mapping[str, Any]) -> dict[str, str]:
    """Sets the node's hardware. Gives the variables that it used, each with how it read it."""
    found: _Found = {}
    for key, value in variables.items():
        if (known := _VARIABLE.fullmatch(key)) and isinstance(value, str | int | float):
            # In a [GROUP:vars] section Ansible leaves a comment in the value.
            found[known.lastgroup or ""] = key, re.split(r"\s+[#;]", str(value))[0]
    used = {key: key for key in (*_read_gpus(node, found), *_read_cpus(node, found))}
    if "memory" in found and (size := _size(*found["memory"])):
        node.memory, key = size, found["memory"][0]
        used[key] = f"{key} (as {size_text(size)})"
    return used


def _count(found: _Found, what: str, largest: int = 65535) -> int | None:
    text = found[what][1] if what in found else ""
    return int(text) if re.fullmatch("[0-9]{1,5}", text) and int(text) <= largest else None


def _gpus(kind: str, count: int) -> Gpus:
    """A name that fits several models is kept as the scheduler's name for them."""
    model = model_of(kind)
    name = as_name(kind, "") if is_foreign(kind) else kind
    return Gpus(model, count, name if model == UNKNOWN_GPU and re.fullmatch(NAME, name) else None)


def _read_gpus(node: Node, found: _Found) -> list[str]:
    if (count := _count(found, "gpus", 256)) is not None:
        key, kind = found.get("gpu_model", ("", ""))
        node.gpus = (_gpus(kind, count),) if count else ()
        return [found["gpus"][0], key] if key else [found["gpus"][0]]
    counts = gpu_counts(found["gres"][1]) if "gres" in found else {}
    if not counts or max(counts.values()) > 256:
        return []
    whole = (_gpus(kind, count) for kind, count in counts.items() if not re.search(PROFILE, kind))
    node.gpus = (*whole, *split_gpus(counts))
    return [found["gres"][0]]


def _read_cpus(node: Node, found: _Found) -> list[str]:
    counts = {what: _count(found, what) for what in ("sockets", "cores", "threads")}
    total = _count(found, "cpus")
    if counts["sockets"] and counts["cores"]:
        layout = Layout(counts["sockets"], counts["cores"], counts["threads"] or 1)
        if total in (None, layout.total):
            node.cpus = layout
            return [found[what][0] for what in (*counts, "cpus") if _count(found, what)]
    # Beside `sockets`, `cores` may be those of one socket or of all.
    for what in ("cpus",) if counts["sockets"] else ("cpus", "total_cores"):
        if count := _count(found, what):
            node.cpus = count
            return [found[what][0]]
    return []


def _size(key: str, text: str) -> int | None:
    """RAM comes in powers of two, so GB is read as GiB."""
    parts = re.fullmatch(r"([0-9]{1,8}(?:\.[0-9]{1,3})?) ?(?:([mgt])i?b?)?", text.lower())
    if not parts:
        return None
    in_name = re.search("_([mg])i?b$", key.lower())
    amount = float(parts[1])
    is_mebibytes = amount > _MOST_GIBIBYTES or "real" in key.lower()
    unit = parts[2] or (in_name and in_name[1]) or ("m" if is_mebibytes else "g")
    size = int(amount * _SCALES[unit]) // 2**20 * 2**20
    return size if 2**28 <= size <= 2**46 else None
