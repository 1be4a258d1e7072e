"""Writes a Site as a short, commented cluster file."""

import re
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from hpcdeploy.importers.folding import folded
from hpcdeploy.importers.groups import Groups, group_keys
from hpcdeploy.importers.site import NOT_CARRIED, Selection, Site
from hpcdeploy.spec.document import KeyPath

SCHEMA_FILE = "cluster.schema.json"
SCHEMA_LINE = f"# yaml-language-server: $schema={SCHEMA_FILE}"
_WIDTH = 110
_MOST_LISTED = 20
_RESOLVER = yaml.resolver.Resolver()


def add_safe_defaults(site: Site) -> None:
    """What a new file gets beyond its source. Nothing acts until `scheduler` is managed."""
    scheduler = site.keys.get("scheduler")
    if scheduler is None or scheduler.get("kind", "slurm") != "slurm":
        return
    later = "Once you manage `scheduler`,"
    settings = scheduler.get("settings", {})
    keys = {"node_access": "jobs"}
    site.guesses.append(
        f"`node_access: jobs`. {later} users reach only nodes where they have a job."
    )
    keys["health_check"] = "5m"
    site.guesses.append(f"`health_check: 5m`. {later} failing nodes are drained and retested.")
    if settings.get("ReturnToService") == "":
        del settings["ReturnToService"]
    if "gres.conf" not in site.files and any(node.gpus for node in site.nodes.values()):
        site.guesses.append(
            f"{later} gres.conf takes GPUs to be NVIDIA's, spread evenly over the sockets."
        )
    site.keys["scheduler"] = {"kind": "slurm"} | keys | scheduler


def cluster_file(site: Site, files_folder: str) -> str:
    """`files_folder` is where `site.files` will lie, seen from the file."""
    groups = Groups(site)
    nodes = {name: group_keys(group) for name, group in groups.by_name.items()}
    comments: dict[KeyPath, list[str]] = {
        ("nodes", n): g.nodes[0].remarks for n, g in groups.by_name.items()
    }
    comments["manage",] = ["Nothing on the hosts is changed until its section is listed here."]
    tables = [keys["ssh"] for keys in nodes.values()]
    ssh = {
        key: _hoisted(tables, key)
        for key in ("user", "port", "identity_file", "jump", "host", "network")
    }
    keys = dict(site.keys)
    data = {
        "version": 1,
        "name": site.name,
        "os": _hoisted(list(nodes.values()), "os"),
        "arch": {"x86_64": None}.get(arch := _hoisted(list(nodes.values()), "arch"), arch),
        **{key: keys.pop(key, None) for key in ("connection", "become")},
        "ssh": ssh,
        "manage": [],
        "networks": {
            name: {"subnet": str(n.subnet), **n.keys} for name, n in site.networks.items()
        },
        "nodes": nodes,
        "sets": groups.sets,
        **keys,
    }
    if any(network.guessed for network in site.networks.values()):
        comments["networks",] = [
            "The source has addresses only, so each subnet is the smallest that holds them."
        ]
    if site.files:
        data["scheduler"] = {
            **keys["scheduler"],
            "files": [f"{files_folder}/{name}" for name in site.files],
        }
    if "" in data.get("scheduler", {}).get("settings", {}).values():
        comments["scheduler", "settings"] = [
            '"" leaves a key to Slurm, where hpcdeploy would give it a value.'
        ]
    lines = [SCHEMA_LINE, *_comment(site.comments, "")]
    for key, value in _plain(data, groups).items():
        if isinstance(value, dict) and key != "ssh":
            lines.append("")
        lines += _entry((key,), value, comments)
    if data.get("nvlink_domains") == {}:
        # Without the key, the hosts would be taken for a rack.
        lines += ["", "nvlink_domains: {}"]
    return "\n".join([*lines, *_left_behind(site)]) + "\n"


def _hoisted(tables: list[dict[str, Any]], key: str) -> Any:
    """The commonest value, if every table has one. The tables keep only those that differ."""
    values = Counter(table.get(key) for table in tables)
    if not values or None in values:
        return None
    usual = values.most_common(1)[0][0]
    for table in tables:
        if table[key] == usual:
            del table[key]
    return usual


def _plain(value: Any, groups: Groups) -> Any:
    """With selectors written out, and without the keys that say nothing."""
    if isinstance(value, Selection):
        return groups.selector(value)
    if not isinstance(value, dict):
        return value
    kept = {key: _plain(inner, groups) for key, inner in value.items()}
    return {key: inner for key, inner in kept.items() if inner is not None and inner != {}}


def _left_behind(site: Site) -> list[str]:
    problems = folded(site.problems, site.subjects)
    dropped = list(dict.fromkeys(p.message for p in problems if p.code == NOT_CARRIED))
    if more := len(dropped[_MOST_LISTED:]):
        dropped[_MOST_LISTED:] = [f"And {more} more, which `init` listed."]
    return ["", *_comment(dropped, "")] if dropped else []


def _comment(sentences: list[str], indent: str) -> list[str]:
    printable = ("".join(c if c.isprintable() else "?" for c in sentence) for sentence in sentences)
    wrapped = (
        textwrap.wrap(
            text, _WIDTH, break_long_words=False, break_on_hyphens=False, subsequent_indent="  "
        )
        for text in printable
    )
    return [f"{indent}# {line}" for lines in wrapped for line in lines]


def _entry(path: KeyPath, value: Any, comments: Mapping[KeyPath, list[str]]) -> Iterator[str]:
    indent = "  " * (len(path) - 1)
    yield from _comment(comments.get(path, []), indent)
    start = f"{indent}{_scalar(path[-1])}:"
    is_section = isinstance(value, dict) and (
        (path[0] == "nodes" and len(path) == 2) or path == ("scheduler", "settings")
    )
    nests = (
        isinstance(value, dict)
        and len(path) < 3
        and any(isinstance(v, dict | list) for v in value.values())
    )
    if not isinstance(value, dict | list):
        yield f"{start} {_scalar(value)}"
    elif not (is_section or nests) and len(line := f"{start} {_flow(value)}") <= _WIDTH:
        yield line
    elif isinstance(value, list) and all(
        isinstance(item, str) and " " not in item for item in value
    ):
        yield from textwrap.wrap(
            f"{start} {_flow(value)}",
            _WIDTH,
            subsequent_indent=f"{indent}  ",
            break_long_words=False,
            break_on_hyphens=False,
        )
    elif isinstance(value, list):
        yield from (start, *(f"{indent}  - {_flow(item)}" for item in value))
    else:
        yield start
        for key, inner in value.items():
            yield from _entry((*path, key), inner, comments)


def _flow(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_flow(key)}: {_flow(inner)}' for key, inner in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_flow, value))}]"
    return _scalar(value, in_flow=True)


def _scalar(value: Any, in_flow: bool = False) -> str:
    """Quoted wherever any YAML reader would take it for something else, as it would 12:00:00, 010
    or NO.
    """
    if not isinstance(value, str):
        return str(value).lower()
    if re.fullmatch("0|[1-9][0-9]{0,14}", value):
        return value
    plain = re.fullmatch(
        r"[\w/][\w./+=-]*( [\w+.]+)*" if in_flow else r"[\w/][\w./+=,\[\]-]*( [\w+.]+)*",
        value,
        re.ASCII,
    )
    typed = _RESOLVER.resolve(yaml.ScalarNode, value, (True, False)) != _RESOLVER.DEFAULT_SCALAR_TAG
    if (
        plain
        and not typed
        and not re.fullmatch(r"[0-9.]+e[0-9+-]+|0o?[0-9]+", value, re.IGNORECASE)
    ):
        return value
    return yaml.dump(
        value, Dumper=yaml.CSafeDumper, default_style='"', width=2**30, allow_unicode=True
    ).strip()
