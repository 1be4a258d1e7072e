"""Says in a few words how two cluster files differ."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from hpcdeploy.base import hostlist

# The sections whose keys are names, each with the word for one of its things.
_NAMED = {
    ("users",): "user",
    ("groups",): "group",
    ("networks",): "network",
    ("storage",): "storage",
    ("environments",): "environment",
    ("extras",): "extra",
    ("scheduler", "partitions"): "partition",
    ("scheduler", "accounts"): "account",
    ("scheduler", "qos"): "qos",
    ("images", "build"): "image",
}
_NOT_STATE = ("ssh", "connection", "checks")


def _table(data: object) -> Mapping[str, Any]:
    return data if isinstance(data, dict) else {}


def _hosts(file: Mapping[str, Any]) -> set[str]:
    found: set[str] = set()
    for group in _table(file.get("nodes")).values():
        listed = _table(group).get("hosts") or ""
        with contextlib.suppress(ValueError):
            found.update(hostlist.expand(listed if isinstance(listed, str) else ",".join(listed)))
    return found


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    before = _hosts(old)
    after = _hosts(new)
    moved = {"added": after - before, "removed": before - after}
    said = [f"{verb} {hostlist.fold(hosts)}" for verb, hosts in moved.items() if hosts]
    return said + list(_walk((), old, new))


def _walk(path: tuple[str, ...], old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    keys = [
        key for key in {**old, **new} if (key in old, old.get(key)) != (key in new, new.get(key))
    ]
    if noun := _NAMED.get(path):
        by_verb: dict[str, list[str]] = {}
        for key in keys:
            verb = "added" if key not in old else "changed" if key in new else "removed"
            by_verb.setdefault(verb, []).append(key)
        yield from (f"{verb} the {noun} {hostlist.brief(names)}" for verb, names in by_verb.items())
        return
    for key in keys:
        own = (*path, key)
        is_table = isinstance(old.get(key), dict) or isinstance(new.get(key), dict)
        if own[0] in _NOT_STATE or (own[0], own[-1]) == ("nodes", "hosts"):
            continue
        if is_table and (
            len(own) < 2
            or own in _NAMED
            or (own[0] == "nodes" and len(own) < 3 and key in old and key in new)
        ):
            yield from _walk(own, _table(old.get(key)), _table(new.get(key)))
        else:
            yield f"changed {'.'.join(own)}"
