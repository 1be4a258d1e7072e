"""Slurm's accounts, their members and its qualities of service.

The objects are `cluster NAME`, `qos NAME`, `account NAME`, `member USER ACCOUNT` and `user NAME`.
One resource of a limit is an attribute of its own, as `GrpTRES:cpu`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from functools import cached_property

from hpcdeploy.agent.schedulers.interface import Refused, call
from hpcdeploy.agent.schedulers.settings.engine import Objects, Store

_QOS = ("Priority", "Flags", "MaxJobsPerUser", "MaxSubmitJobsPerUser", "MaxWall", "MaxTRESPerUser")
_ACCOUNT = ("ParentName", "Fairshare", "GrpJobs", "MaxWall", "GrpTRES", "QOS", "DefaultQOS")


def _rows(what: str, fields: tuple[str, ...], *conditions: str) -> Iterator[dict[str, str]]:
    listed = call(
        [
            "sacctmgr",
            "--noheader",
            "--parsable2",
            "show",
            what,
            *conditions,
            f"format={','.join(fields)}",
        ]
    )
    for line in listed.splitlines():
        row = {}
        for key, value in zip(fields, line.split("|")):
            pairs = (
                (pair.split("=") for pair in value.split(",")) if "TRES" in key and value else ()
            )
            row.update({f"{key}:{resource}": amount for resource, amount in pairs} or {key: value})
        yield {key: value for key, value in row.items() if value}


class Sacctmgr(Store):
    def __init__(self, cluster: str) -> None:
        self._here = f"cluster={cluster}"

    def _do(self, *words: str) -> None:
        try:
            call(["sacctmgr", "--immediate", *words])
        except Refused as error:
            if "Nothing" not in str(error):
                raise Refused(f"sacctmgr {' '.join(words)}: {error}") from None

    def read(self, names: Collection[str]) -> Objects:
        found: Objects = {f"cluster {row['Cluster']}": {} for row in _rows("cluster", ("Cluster",))}
        found |= {f"qos {row['Name']}": row for row in _rows("qos", ("Name", *_QOS))}
        # Without the limits that an account only inherits.
        for row in _rows("association", ("Account", "User", *_ACCOUNT), self._here, "woplimits"):
            found[
                f"member {row['User']} {row['Account']}"
                if "User" in row
                else f"account {row['Account']}"
            ] = row
        return found | {
            f"user {row['User']}": row
            for row in _rows("user", ("User", "DefaultAccount"), self._here)
        }

    @cached_property
    def _knows_gpus(self) -> bool:
        return {"Type": "gres", "Name": "gpu"} in _rows("tres", ("Type", "Name"))

    def postponed(self, attribute: str) -> bool:
        # Only slurmctld can tell the database of a resource.
        return attribute.endswith(":gres/gpu") and not self._knows_gpus

    def _where(self, name: str) -> list[str]:
        kind, own, *account = name.split()
        here = [self._here] if kind not in ("qos", "cluster") else []
        return [
            kind.replace("member", "user"),
            f"name={own}",
            *(f"account={one}" for one in account),
            *here,
        ]

    def create(self, name: str, attributes: Mapping[str, str]) -> None:
        # A user comes and goes with its memberships.
        if not name.startswith("user "):
            self._do("add", *self._where(name))

    def change(self, name: str, attributes: Mapping[str, str | None]) -> None:
        kind, *conditions = self._where(name)
        pairs: dict[str, list[str]] = {}
        for attribute, value in attributes.items():
            key, _, resource = attribute.partition(":")
            unset = "" if key == "QOS" else "-1"
            pairs.setdefault(key.removesuffix("Name"), []).append(
                f"{resource}{'=' if resource else ''}{value or unset}"
            )
        # sacctmgr moves an account in a command that does nothing else.
        for keys in ({"Parent"} & pairs.keys(), pairs.keys() - {"Parent"}):
            if keys:
                settings = (f"{key}={','.join(pairs[key])}" for key in sorted(keys))
                self._do("modify", kind, "where", *conditions, "set", *settings)

    def delete(self, name: str) -> None:
        # Its jobs' records stay.
        if not name.startswith(("user ", "cluster ")):
            kind, *conditions = self._where(name)
            self._do("delete", kind, "where", *conditions)
