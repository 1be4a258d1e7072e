"""OpenPBS's objects: `server`, `resource NAME`, `queue NAME` and `node HOST`."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

from hpcdeploy.agent.schedulers.interface import SchedulerError, call
from hpcdeploy.agent.schedulers.pbs import program
from hpcdeploy.agent.schedulers.settings.engine import Objects, Store

_SET = re.compile(r"(?m)^set (server|(?:resource|queue|node) \S+) (\S+) (\+?)= (.*)$")


def _qmgr(directive: str) -> str:
    try:
        return call([program("qmgr"), "-c", directive])
    except SchedulerError as error:
        if re.search("No Active Nodes|Server has no node list", str(error)):
            return ""
        raise SchedulerError(f"{directive[:200]}: {error}") from None


class Qmgr(Store):
    def read(self, names: Collection[str]) -> Objects:
        printed = _qmgr("print server") + _qmgr("print node @default")
        found: Objects = {
            name: {} for name in ("server", *re.findall(r"(?m)^create (\S+ \S+)", printed))
        }
        for name, key, more, value in _SET.findall(printed):
            own = found.setdefault(name, {})
            own[key] = (f"{own[key]}," if more and key in own else "") + value.strip("\"'")
        return found

    def create(self, name: str, attributes: Mapping[str, str]) -> None:
        needed = ",".join(
            f"{key}={attributes[key]}"
            for key in ("type", "flag", "queue_type")
            if key in attributes
        )
        _qmgr(f"create {name} {needed}")

    def change(self, name: str, attributes: Mapping[str, str | None]) -> None:
        for key, value in attributes.items():
            mark = "'" if '"' in (value or "") else '"'
            _qmgr(f"set {name} {key} = {mark}{value}{mark}" if value else f"unset {name} {key}")

    def delete(self, name: str) -> None:
        _qmgr(f"delete {name}")
