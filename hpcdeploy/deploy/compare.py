"""For each kind of resource: what to ask the host, and whether the answer differs from what is
wanted.
"""

import difflib
import re
import stat
from dataclasses import dataclass, replace
from datetime import date, timedelta
from typing import Any, Literal, assert_never

from hpcdeploy.agent.changes import answer
from hpcdeploy.agent.probe.command import Evaluate, Output, Run
from hpcdeploy.agent.probe.homes import HasHome, HasJobKey
from hpcdeploy.agent.probe.packages import HasDeb
from hpcdeploy.agent.probe.question import Question
from hpcdeploy.agent.probe.system import (
    AccountState,
    FileState,
    GroupState,
    ReadAccount,
    ReadFile,
    ReadGroup,
    UnixAccount,
)
from hpcdeploy.remote import packer
from hpcdeploy.remote.ask import Answers, Unknown
from hpcdeploy.state import resources as r
from hpcdeploy.state import words

Action = Literal["create", "update", "remove"]
# For a guard, which shares the host with jobs and with the other guards.
_SECONDS = 60


@dataclass(frozen=True)
class Difference:
    action: Action
    diff: str
    # Whether something is lost by it, as against only a mode or an addition.
    replaces: bool = False
    # Whether jobs survive it, though they do not survive every change of its resource.
    harmless: bool = False
    # What the admin has to agree to, as "deletes the account vision and its record of usage".
    consequence: str | None = None
    # Whether a daemon has all its files, and only runs with other settings.
    outdated: bool = False


@dataclass(frozen=True)
class NotApplicable:
    reason: str


class Conflict(Exception):
    """Something else on the host stands where the resource should."""


def question(resource: r.Resource) -> Question[Any]:
    match resource:
        case r.Package(installer="apt"):
            return HasDeb(resource.name, resource.unless)
        case r.Package():
            script = (
                f"rpm -q --whatprovides {resource.name} || {{ {resource.unless or 'false'}; }} || "
                "exit 1"
            )
            return Run(script, _SECONDS)
        case r.File():
            return ReadFile(resource.name, not resource.private, resource.sha256)
        case r.Block():
            return ReadFile(resource.name, with_text=True)
        case r.Folder() | r.Secret():
            return ReadFile(resource.name)
        case r.User():
            return ReadAccount(
                resource.name, resource.uid, resource.gid, resource.home, resource.groups
            )
        case r.UserGroup():
            return ReadGroup(resource.name, resource.gid)
        case r.Home():
            return HasHome(resource.home)
        case r.JobKey():
            return HasJobKey(
                resource.home, resource.uid, resource.gid, resource.key, resource.options
            )
        case r.Program():
            return Evaluate(resource.guard)
        case r.Command() | r.Service():
            return Run(resource.guard, _SECONDS)
        case _:
            assert_never(resource)


def source_questions(secret: r.Secret) -> list[ReadFile]:
    """For the controller: its copy, and the file that it adopts if it has no copy yet."""
    return [ReadFile(secret.source), ReadFile(secret.name)]


def compare(
    resource: r.Resource, answers: Answers, controller: Answers | None
) -> Difference | NotApplicable | None:
    """Raises Unknown where the state could not be read."""
    try:
        found = answers[question(resource)]
    except Unknown as error:
        raise Unknown(f"{words.thing(resource.id)}: {error}") from None
    if isinstance(found, Output) and found.code not in (0, 1):
        raise Unknown(f"{words.thing(resource.id)}: {found.gist()}")
    match resource:
        case r.Package(installer="apt"):
            return None if found else Difference("create", "")
        case r.Package():
            return Difference("create", "") if found.code else None
        case r.Folder():
            if found.exists and not found.is_folder:
                raise Conflict(f"{resource.name} is not a folder")
            # A folder without an owner is the site's to share as it likes.
            return _path(resource, found, None) if resource.owner or not found.exists else None
        case r.File():
            return _file(resource, found)
        case r.Secret():
            sources = [controller[q] for q in source_questions(resource)] if controller else []
            if found.exists and not controller:
                return Difference("update", "cannot be compared without the controller")
            same = found.sha256 == next(
                (source.sha256 for source in sources if source.exists), None
            )
            return _path(
                resource, found, None if same else "the controller's key, which is not shown"
            )
        case r.Block():
            marked = re.search(
                rf"^{resource.BEGIN}\n(.*?)^{resource.END}$",
                found.text or "",
                re.MULTILINE | re.DOTALL,
            )
            if marked and marked[1] == f"{resource.text}\n":
                return None
            return Difference(
                "update" if marked else "create", _diff(marked[1] if marked else "", resource.text)
            )
        case r.User():
            return _user(resource, found)
        case r.UserGroup():
            return _group(resource, found)
        case r.Command() | r.Service():
            return _by_guard(found)
        case _:
            assert_never(resource)


def _by_guard(output: Output) -> Difference | NotApplicable | None:
    said = answer.read(output.out.strip())
    if not output.code:
        return NotApplicable(said.text) if said.not_applicable else None
    if said.refused:
        raise Conflict(said.text)
    return Difference(
        "update",
        said.text if output.out.strip() else output.gist(),
        replaces=said.replaces,
        harmless=said.harmless,
        outdated=said.outdated,
        consequence="; ".join(said.consequences) or None,
    )


def _file(file: r.File, found: FileState) -> Difference | None:
    if found.is_folder:
        raise Conflict(f"{file.name} is a folder")
    if file.content is None:
        return (
            Difference("remove", _diff(found.text or "", ""), replaces=True)
            if found.exists
            else None
        )
    if found.sha256 == file.sha256:
        return _path(file, found, None)
    # What is there now may be a secret, though its successor is none.
    was_private = found.exists and file.mode & ~found.mode & stat.S_IROTH
    if file.private or was_private:
        return _path(file, found, "new content, which is not shown")
    if packer.is_packed(file.content):
        return _path(file, found, "a program of hpcdeploy's, in this release and for this file")
    return _path(file, found, _diff(found.text or "", file.content.decode()) or "line ends differ")


def _path(
    resource: r.File | r.Folder | r.Secret, found: FileState, content: str | None
) -> Difference | None:
    if not found.exists:
        return Difference("create", content or "")
    lines = [content] if content else []
    if resource.daemon_group and found.group in (resource.owner, resource.daemon_group):
        found = replace(
            found, mode=found.mode & (resource.mode | ~stat.S_IRGRP), group=resource.owner or ""
        )
    if found.mode != resource.mode:
        lines.append(f"mode {found.mode:04o} -> {resource.mode:04o}")
    group = resource.group or resource.owner
    if group and found.group == str(resource.gid):
        found = replace(found, group=group)
    if resource.owner and (found.owner, found.group) != (resource.owner, group):
        lines.append(f"owner {found.owner}:{found.group} -> {resource.owner}:{group}")
    # A folder that passes to another group is lost to those who used it.
    replaces = bool(content) or resource.group not in (None, found.group)
    return Difference("update", "\n".join(lines), replaces) if lines else None


def _user(user: r.User, found: AccountState) -> Difference | None:
    if found.uid_holder not in (None, user.name):
        raise Conflict(f"uid {user.uid} of {user.name} belongs to {found.uid_holder}")
    if found.gid_holder not in (None, user.name):
        raise Conflict(f"gid {user.gid} of {user.name} belongs to the group {found.gid_holder}")
    account = found.account
    lines = moves(user, account) if account else [f"uid {user.uid}"]
    replaces = bool(lines) if account else found.own_group_gid not in (None, user.gid)
    if account and user.shell not in (None, account.shell):
        lines.append(f"shell {account.shell} -> {user.shell}")
    if user.full_name and not (account and account.full_name == user.full_name):
        lines.append(f"full name {user.full_name}")
    lines += [
        f"join {group}" for group in user.groups if not account or group not in account.groups
    ]
    if user.expiry_day and not (account and account.expiry_day == str(user.expiry_day)):
        lines.append(f"expires {date(1970, 1, 1) + timedelta(user.expiry_day)}")
    if is_locked(found):
        lines.append("unlock")
    action: Action = "update" if account else "create"
    return Difference(action, "\n".join(lines), replaces) if lines else None


def moves(user: r.User, account: UnixAccount) -> list[str]:
    """The changes that part an account from its files."""
    pairs = {
        "uid": (account.uid, user.uid),
        "gid": (account.gid, user.gid),
        "home": (account.home, user.home),
    }
    return [f"{key} {old} -> {new}" for key, (old, new) in pairs.items() if new not in (None, old)]


def _group(group: r.UserGroup, found: GroupState) -> Difference | None:
    if found.gid_holder not in (None, group.name):
        raise Conflict(f"gid {group.gid} of {group.name} belongs to the group {found.gid_holder}")
    if found.gid is None:
        return Difference("create", f"gid {group.gid}" if group.gid else "")
    if group.gid not in (None, found.gid):
        return Difference("update", f"gid {found.gid} -> {group.gid}", replaces=True)
    return None


def is_internal(resource: r.Resource, difference: Difference) -> bool:
    is_content = difference.action == "create" or difference.replaces
    return isinstance(resource, r.File | r.Folder) and resource.internal and is_content


def is_locked(found: AccountState) -> bool:
    return bool(found.account and found.account.expiry_day == r.LOCKED_DAY)


def _diff(old: str, new: str) -> str:
    lines = list(difflib.unified_diff(old.splitlines(), new.splitlines(), lineterm="", n=1))[2:]
    # A site's own Slurm settings may hold a password.
    return re.sub(r"(?i)((?:pass(?:word|wd)?|secret|token)\w*\s*=)\S+", r"\1***", "\n".join(lines))


def may_be_undone_by_packages(resource: r.Resource) -> bool:
    """A package brings files, so what is right before it comes may be wrong after."""
    if resource.storage or resource.disturbs_jobs or resource.cost != "live":
        return False
    if isinstance(resource, r.Program):
        return not resource.confirm
    return isinstance(resource, r.Command | r.File | r.Folder | r.Block)
