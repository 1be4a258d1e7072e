"""Asks the hosts' BMCs through the controller, and finds out whose each one is."""

import contextlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TypeVar

from hpcdeploy.agent.healing.questions import ReadRecords
from hpcdeploy.agent.healing.record import Record
from hpcdeploy.agent.power.identity import Identity, Owners
from hpcdeploy.agent.power.questions import Identify, ReadPower
from hpcdeploy.agent.probe.question import Question
from hpcdeploy.base.problems import Failure
from hpcdeploy.remote.ask import Unknown, ask, unreachable_problems
from hpcdeploy.spec.bmcs import bmcs_of
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.state.parts import state_folder

A = TypeVar("A")


@dataclass(frozen=True)
class Found:
    is_on: bool
    # The host whose machine the BMC switches. None if that is no host whose identity is known.
    owner: str | None
    # Whether the host and the BMC both say which machine they are, and disagree.
    differs: bool


def ask_each(
    cluster: Cluster, questions: Mapping[str, Question[A]]
) -> tuple[dict[str, A], dict[str, str]]:
    """The answers by host, and why the others have none. Raises Failure with no controller."""
    assert cluster.controller
    controller = cluster.controller.name
    asked = ask(cluster, {controller: questions.values()})
    if asked.unreachable:
        raise Failure(*unreachable_problems(cluster, asked.unreachable))
    answers = {}
    failures = {}
    for name, question in questions.items():
        try:
            answers[name] = asked.answers[controller][question]
        except Unknown as error:
            failures[name] = str(error).rstrip(".")
    return answers, failures


def stored_records(cluster: Cluster) -> dict[str, Record]:
    """Raises Unknown."""
    if not cluster.controller:
        return {}
    controller = cluster.controller.name
    question = ReadRecords(state_folder(cluster))
    return ask(cluster, {controller: [question]}).of(controller)[question]


def look(cluster: Cluster, names: Collection[str]) -> tuple[dict[str, Found], dict[str, str]]:
    """What each host's BMC says, and why the others say nothing."""
    bmcs = bmcs_of(cluster)
    readings, failures = ask_each(cluster, {name: ReadPower(bmcs[name]) for name in names})
    known = _identities(cluster, [name for name, reading in readings.items() if reading.is_on])
    owners = Owners(known)
    found = {}
    for name, reading in readings.items():
        owner = owners.of(reading.identity)
        differs = owner != name and bool(owner or (reading.identity and known.get(name)))
        found[name] = Found(reading.is_on, owner, differs)
    return found, failures


def _identities(cluster: Cluster, running: Collection[str]) -> dict[str, Identity]:
    """A node's record has it from the last health check, so also once the node is frozen."""
    assert cluster.controller
    known = {}
    with contextlib.suppress(Unknown):
        records = stored_records(cluster)
        known = {name: own.identity for name, own in records.items() if name in cluster.hosts}
    unknown = {cluster.controller.name, *(name for name in running if not known.get(name))}
    for name, answers in ask(cluster, {name: [Identify()] for name in unknown}).answers.items():
        with contextlib.suppress(Unknown):
            known[name] = answers[Identify()]
    return known
