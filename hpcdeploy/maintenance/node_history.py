"""Reads and writes the nodes' events, which the controller keeps."""

from collections.abc import Iterable

from hpcdeploy.agent.health.events import Event, ReadEvents, RecordEvents, timestamp
from hpcdeploy.base.problems import Failure, Problem
from hpcdeploy.remote.ask import Unknown, ask
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.state.lock_hosts import admin, lock_hosts
from hpcdeploy.state.parts import state_folder


def keeping_host(cluster: Cluster) -> str | None:
    """None if hpcdeploy may write on no host."""
    return next(iter(lock_hosts(cluster)), None)


def question(cluster: Cluster) -> ReadEvents:
    return ReadEvents(state_folder(cluster))


def read(cluster: Cluster) -> list[Event]:
    if not (host := keeping_host(cluster)):
        return []
    try:
        return ask(cluster, {host: [question(cluster)]}).of(host)[question(cluster)]
    except Unknown as error:
        message = f"The nodes' history on {host} cannot be read: {str(error).rstrip('.')}."
        raise Failure(Problem("node-history", message, "Mend that, and try again.")) from None


def by_admin(host: str, event: str, message: str, check: str | None = None) -> Event:
    return Event(timestamp(), host, event, check, admin(), message)


def record(cluster: Cluster, events: Iterable[Event]) -> list[Problem]:
    """What was done stays done if this fails, so it only warns."""
    writing = RecordEvents(state_folder(cluster), tuple(events))
    if not writing.events or not (host := keeping_host(cluster)):
        return []
    try:
        ask(cluster, {host: [writing]}).of(host)[writing]
    except Unknown as error:
        message = f"This is missing from the nodes' history on {host}: {str(error).rstrip('.')}."
        return [Problem("node-history", message, "Mend that for the next time.", "warning")]
    return []
