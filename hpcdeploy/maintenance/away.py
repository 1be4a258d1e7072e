"""Nodes that are known to be out. What is known of them fails no command, and a surprise does."""

import contextlib
from collections.abc import Collection, Iterator, Mapping

from hpcdeploy.agent.healing.questions import Oversee, Overview
from hpcdeploy.agent.healing.record import Record
from hpcdeploy.base.hostlist import fold
from hpcdeploy.base.problems import Problem
from hpcdeploy.maintenance.drains import record_keeper, scheduler_host
from hpcdeploy.remote.ask import Round, Unknown, ask
from hpcdeploy.spec.cluster import Cluster


def questions(cluster: Cluster) -> dict[str, list[Oversee]]:
    """By host."""
    if not scheduler_host(cluster):
        return {}
    keeper, place = record_keeper(cluster)
    return {keeper: [Oversee(place)]}


def overview_in(cluster: Cluster, asked: Round) -> Overview:
    """Where the records cannot be read, no node is known to be out."""
    for keeper, (question,) in questions(cluster).items():
        with contextlib.suppress(Unknown, KeyError):
            return asked.of(keeper)[question]
    return Overview({})


def read_overview(cluster: Cluster) -> Overview:
    return overview_in(cluster, ask(cluster, questions(cluster)))


def may_be_silent(cluster: Cluster, overview: Overview) -> set[str]:
    """The nodes that need not answer. One that other hosts depend on has to."""
    servers = {store.server for store in cluster.spec.storage.values()}
    return {
        name
        for name, record in overview.records.items()
        if (record.is_taken_out or record.must_catch_up)
        and name in cluster.hosts
        and name not in servers
        and not cluster.hosts[name].has("controller", "login")
    }


def away(cluster: Cluster, overview: Overview, unread: Collection[str]) -> set[str]:
    """Those that are out, and cannot be read or have a fault that only a check can close."""
    faulty = {
        name
        for name, record in overview.records.items()
        if any(fault.closed_by != "node" for fault in record.draining_faults)
    }
    return may_be_silent(cluster, overview).intersection(unread) | faulty.difference(unread)


def keeping_access(records: Mapping[str, Record]) -> set[str]:
    return {name for name, own in records.items() if own.behind and own.behind.keeps_access}


def access_stays(names: Collection[str]) -> Iterator[Problem]:
    """Of nodes that are away."""
    if names:
        message = f"{fold(names)} is away, and still has the access that was taken back."
        remedy = "Run `apply` as soon as it is up: logins work there until then."
        yield Problem("access-stays", message, remedy, "warning")
