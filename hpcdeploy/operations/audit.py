"""Puts a command in the history that applies no cluster file, such as `run` or `node drain`."""

import os
import time
from collections.abc import Iterable
from typing import Self

from hpcdeploy.agent.health.events import timestamp
from hpcdeploy.agent.probe.audit import WriteEntry
from hpcdeploy.base import effects
from hpcdeploy.base.hostlist import fold
from hpcdeploy.base.outcome import Outcome
from hpcdeploy.base.problems import Problem
from hpcdeploy.deploy import history
from hpcdeploy.deploy.hiding import hider
from hpcdeploy.maintenance.node_history import keeping_host
from hpcdeploy.remote.ask import Unknown, ask
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.typed_secrets import holds_secret
from hpcdeploy.state.lock_hosts import admin

_LONGEST_DETAIL = 1000


class Audit:
    """It takes no lock and only warns, since an admin needs these commands most while a rollout is
    stuck or the controller is down.
    """

    def __init__(self, result: Outcome) -> None:
        self._result = result
        self._begun: tuple[Cluster, str, history.CommandEntry] | None = None

    def __enter__(self) -> Self:
        return self

    def begin(self, cluster: Cluster, command: str, hosts: Iterable[str], detail: str = "") -> None:
        """Comes just before the first change, so that a command which is killed has its entry."""
        if not keeping_host(cluster):
            return
        if holds_secret(detail):
            detail = "(text that may hold a secret)"
        elif detail:
            detail = hider(cluster)(detail)
        if len(detail) > _LONGEST_DETAIL:
            detail = f"{detail[:_LONGEST_DETAIL]} ..."
        entry = history.CommandEntry(
            format=history.FORMAT,
            time=timestamp(),
            by=admin(),
            command=command,
            status="unfinished",
            hosts=fold(hosts),
            summary=[detail] if detail else [],
        )
        path = history.commands_pattern(cluster).replace("*", f"{time.time_ns()}-{os.getpid()}")
        effects.changing()
        if self._write(cluster, path, entry):
            self._begun = (cluster, path, entry)

    def __exit__(self, raised: type[BaseException] | None, *_: object) -> None:
        if self._begun and raised is not KeyboardInterrupt:
            cluster, path, entry = self._begun
            entry.status = "done" if self._result.ok and not raised else "failed"
            self._write(cluster, path, entry)

    def _write(self, cluster: Cluster, path: str, entry: history.CommandEntry) -> bool:
        host = keeping_host(cluster)
        assert host
        writing = WriteEntry(path, entry.model_dump_json(indent=1))
        try:
            ask(cluster, {host: [writing]}).of(host)[writing]
        except Unknown as error:
            what = "How this command ended" if self._begun else "This command"
            message = f"{what} is missing from the history on {host}: {str(error).rstrip('.')}."
            self._result.warn([Problem("no-history", message, "Mend that for the next time.")])
            return False
        return True
