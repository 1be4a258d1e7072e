"""Slurm's accounts, their members and its qualities of service.

The objects are `cluster NAME`, `qos NAME`, `account NAME`, `member USER ACCOUNT` and `user NAME`.
One resource of a limit is an attribute of its own, as `GrpTRES:cpu`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from functools import cached_property

from hpcdeploy.agent.schedulers.interface import SchedulerError, call
from hpcdeploy.agent.schedulers.settings.engine import Objects, Store
from hpcdeploy.agent.schedulers.slurm_listing import squeue

_QOS = ("Priority", "Flags", "MaxJobsPerUser", "MaxSubmitJobsPerUser", "MaxWall", "MaxTRESPerUser")
_ACCOUNT = (
    "ParentName",
    "Fairshare",
    "GrpJobs",
    "GrpSubmitJobs",
    "MaxWall",
    "GrpTRES",
    "GrpTRESMins",
    "QOS",
    "DefaultQOS",
)
_BUDGET = "GrpTRESMins:gres/gpu"
_DECLARED_AS = {
    "ParentName": "parent",
    "Fairshare": "share",
    "Priority": "priority",
    "GrpJobs": "max_jobs",
    "MaxJobsPerUser": "max_jobs",
    "MaxSubmitJobsPerUser": "max_queued",
    "GrpSubmitJobs": "max_queued",
    "MaxWall": "max_time",
    "GrpTRES:cpu": "max_cpus",
    "MaxTRESPerUser:cpu": "max_cpus",
    "GrpTRES:gres/gpu": "max_gpus",
    "MaxTRESPerUser:gres/gpu": "max_gpus",
    _BUDGET: "gpu_hours",
    "QOS": "qos",
    "DefaultQOS": "default qos",
    "DefaultAccount": "account",
}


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
        except SchedulerError as error:
            if "Nothing" not in str(error):
                raise SchedulerError(f"sacctmgr {' '.join(words)}: {error}") from None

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

    def needs_server(self, attribute: str) -> bool:
        # Only slurmctld can tell the database of a resource.
        return attribute.endswith(":gres/gpu")

    def title(self, name: str) -> str | None:
        kind, own, *account = name.split()
        if kind == "member":
            return f"user {own} in {account[0]}"
        return None if kind in ("user", "cluster") else name

    def key(self, attribute: str) -> str:
        return _DECLARED_AS.get(attribute, attribute)

    def value(self, attribute: str, value: str) -> str:
        return f"{int(value) / 60:.10g}" if attribute == _BUDGET and value.isdigit() else value

    @cached_property
    def _jobs(self) -> list[list[str]] | None:
        """The user, account and QoS of each. None while slurmctld does not answer."""
        try:
            listed = squeue(["UserName", "Account", "QOS"], "--all")
        except SchedulerError:
            return None
        return [[field.lower() for field in row] for row in set(map(tuple, listed))]

    @cached_property
    def _parents(self) -> dict[str, str]:
        rows = _rows("association", ("Account", "ParentName"), self._here)
        return {row["Account"]: row["ParentName"] for row in rows if "ParentName" in row}

    def _has_jobs(self, name: str, wanted: Collection[str]) -> bool:
        kind, own, *where = name.split()
        if self._jobs is None:
            return True
        if kind == "qos":
            return any(qos == own for _, _, qos in self._jobs)
        if kind == "account":
            # Deleting an account deletes those below it.
            below = [f"account {child}" for child, parent in self._parents.items() if parent == own]
            return any(account == own for _, account, _ in self._jobs) or any(
                self._has_jobs(child, wanted) for child in below if child not in wanted
            )
        # Slurm keeps a user's default account while the user has another.
        is_leaving = f"user {own}" not in wanted
        return any(user == own and (is_leaving or [a] == where) for user, a, _ in self._jobs)

    def closing(self, name: str, wanted: Collection[str]) -> dict[str, str] | None:
        if not self.title(name) or not self._has_jobs(name, wanted):
            return None
        # Not MaxSubmitJobs, which a QoS's own limit would overrule. No account lists such a QoS.
        return {} if name.startswith("qos ") else {"GrpSubmitJobs": "0"}

    def loss(self, name: str) -> str | None:
        kind, own, *_ = name.split()
        if kind != "account" or not self._was_used(own):
            return None
        return f"deletes the account {own} and its usage, which fair share and budgets count"

    def _was_used(self, account: str) -> bool:
        options = ["--noheader", "--parsable2", f"--accounts={account}"]
        try:
            usage = call(["sshare", *options, "--format=RawUsage"]).split()
            if any(int(amount) for amount in usage):
                return True
            # sshare lags by minutes.
            return bool(
                call(["sacct", *options, "-aX", "--starttime=now-1days", "-oJobID"]).strip()
            )
        except SchedulerError:
            return True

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
