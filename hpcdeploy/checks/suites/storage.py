"""Each file system is mounted, takes a user's file, and is the same one on all its hosts."""

import secrets
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

from hpcdeploy.agent.health.checks import mounts
from hpcdeploy.agent.health.expected import ExpectedMount
from hpcdeploy.agent.health.result import Result, failed, folded, passed, skipped
from hpcdeploy.agent.health.traits import Harm, Needs
from hpcdeploy.agent.probe.command import Output, Run
from hpcdeploy.base.hostlist import fold
from hpcdeploy.checks.engine.registry import check
from hpcdeploy.checks.engine.survey import Survey, reason, text_of
from hpcdeploy.remote.ask import Unknown
from hpcdeploy.spec.cluster import Host
from hpcdeploy.spec.models.storage import Storage

# A user's place is the home, a folder of the user's name, or the top. It prints the folder, then
# what went wrong.
_WRITE = """\
case $HOME/ in {path}/*) place=$HOME ;; *) place={path}/$USER; [ -d "$place" ] || place={path} ;; esac
echo "$place"
mkdir -p -m 700 "$place/{folder}" && echo written > "$place/{folder}/{host}" && sync "$place/{folder}/{host}"
"""
# The server and its folder. A disk's name has no colon, and is the same on many hosts.
_SOURCE = "findmnt -n -o SOURCE -T {path} | tail -n 1 | grep :"


@dataclass
class Attempt:
    """One host's try at leaving a file."""

    user: str
    # Where the user tried, and why it failed.
    place: str
    error: str
    # The first of the files, from all hosts, that this host then saw. Hosts that share the storage
    # see the same. Where nobody could write, the server that it is mounted from.
    first_seen: str = ""


def _stores(survey: Survey) -> Iterator[tuple[str, Storage, dict[str, Result]]]:
    """With what `storage.mounted` finds on each host."""
    for name, store in sorted(survey.cluster.spec.storage.items()):
        mount = ExpectedMount(name, store.path)
        results = {}
        for host in survey.hosts:
            node = survey.node(host)
            if mount in node.expected.mounts:
                answer = node.answer(mounts.question_about(mount))
                results[host.name] = mounts.mounted(store.path, answer, node.expected.is_client)
        yield name, store, results


def _attempts(survey: Survey) -> Iterator[tuple[Storage, dict[str, Attempt], dict[str, str]]]:
    for name, store, results in _stores(survey):
        hosts = [
            survey.cluster.hosts[host]
            for host, result in results.items()
            if result.status != "fail"
        ]
        attempts = survey.evidence.keep(
            f"storage.written {name}", dict[str, Attempt], partial(_write, survey, store, hosts)
        )
        yield (
            store,
            attempts,
            {host: f"{store.path} is not mounted" for host in results if host not in attempts},
        )


def _write(survey: Survey, store: Storage, hosts: list[Host]) -> dict[str, Attempt]:
    folder = f".hpcdeploy-check-{secrets.token_hex(6)}"
    path = shlex.quote(store.path)

    def on_each(script: str, users: Mapping[str, str | None]) -> dict[str, Output | Unknown]:
        return survey.ask(
            {
                h: Run(script.format(path=path, folder=folder, host=h), 15, u)
                for h, u in users.items()
            }
        )

    writers: dict[str, str | None] = {host.name: survey.user_on(host) for host in hosts}
    find_place = _WRITE.partition("\n")[0]
    try:
        attempts = {
            host: Attempt(
                writers[host] or "",
                "" if isinstance(a, Unknown) else a.out.strip(),
                "" if text_of(a) else reason(a),
            )
            for host, a in on_each(_WRITE, writers).items()
        }
        if all(attempt.error for attempt in attempts.values()):
            # No place for this user, as on a project's share. One server shows that it is shared.
            sources = {text_of(answer).strip() for answer in on_each(_SOURCE, writers).values()}
            if len(sources) == 1 and (source := sources.pop()):
                return {host: replace(own, first_seen=source) for host, own in attempts.items()}
            if survey.cluster.spec.become:
                writers = dict.fromkeys(writers, "root")
                on_each(_WRITE, writers)
        for host, answer in on_each(
            f'{find_place}\nLC_ALL=C ls "$place/{{folder}}" | head -n 1', writers
        ).items():
            attempts[host].first_seen = text_of(answer).strip()
    finally:
        on_each(
            f'{find_place}\nrm -f "$place/{{folder}}/{{host}}"; rmdir "$place/{{folder}}"', writers
        )
    return attempts


@check(
    "storage.writable",
    "A user can write there, if the user has a folder there",
    needs=Needs.CLUSTER,
    harm=Harm.BREAKS_JOBS,
)
def writable(survey: Survey) -> Iterator[Result]:
    for store, attempts, absent in _attempts(survey):
        anyone = not all(attempt.error for attempt in attempts.values())
        for_software = f"{survey.cluster.prefix}/".startswith(f"{store.path}/")
        yield from folded(
            {h: judge_writable(store.path, a, anyone, for_software) for h, a in attempts.items()}
        )
        yield from skipped(absent)


def judge_writable(
    path: str, attempt: Attempt, works_elsewhere: bool, for_software: bool
) -> Result | None:
    if not attempt.error:
        return passed(f"{attempt.user} can write in {attempt.place}.")
    cause = attempt.error.rpartition(": ")[2]
    # Storage for software or for one project is not meant for this user, so there is no verdict.
    not_theirs = for_software or cause == "Permission denied"
    if attempt.place == path and not works_elsewhere and not_theirs:
        return None
    message = f"{attempt.user} cannot write in {attempt.place or path}: {cause}."
    return failed(message, remedy="Check the mount's options, the free space and the owner.")


@check(
    "storage.shared",
    "The hosts see each other's test files",
    needs=Needs.PEER,
    harm=Harm.BREAKS_JOBS,
)
def shared(survey: Survey) -> Iterator[Result]:
    for store, attempts, absent in _attempts(survey):
        if len(survey.cluster.names(store.nodes) - {store.server}) > 1:
            yield from judge_shared(
                store.path, {host: attempt.first_seen for host, attempt in attempts.items()}
            )
            yield from skipped(absent)


def judge_shared(path: str, first_seen: Mapping[str, str]) -> Iterator[Result]:
    views: dict[str, list[str]] = {}
    for host, seen in first_seen.items():
        views.setdefault(seen, []).append(host)
    blind = views.pop("", [])
    most = max(views.values(), key=len, default=[])
    if not most or len(first_seen) < 2:
        why = f"no second host has {path}" if most else f"no file could be written in {path}"
        yield from skipped(dict.fromkeys(first_seen, why))
        return
    remedy = (
        "Mount the shared file system there. "
        "What was written to this path so far lies on another disk."
    )
    if len(most) == 1:
        message = f"No two hosts see the same files in {path}."
        yield failed(message, hosts=first_seen, remedy=remedy, pinned=False)
        return
    yield passed(f"They see each other's files in {path}.", hosts=most)
    if others := [
        *blind,
        *(host for hosts in views.values() if hosts is not most for host in hosts),
    ]:
        yield failed(f"{path} is not the one that {fold(most)} share.", hosts=others, remedy=remedy)
