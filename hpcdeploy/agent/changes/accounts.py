"""Gives any number of users their accounts, keys and homes, in one step.

Each row of the input is a resource's id, a function below, and its arguments. A row that fails
holds up no other.
"""

from __future__ import annotations

import json
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from hpcdeploy.agent.changes.steps import call, writing
from hpcdeploy.agent.probe.homes import MARK, HasHome, HasJobKey
from hpcdeploy.agent.probe.system import AccountState, ReadAccount, ReadFile

# Built aside and renamed, so that a killed run leaves no half-made home.
MAKE_HOME = """\
umask 022; mkdir -p "$(dirname "$1")"
new=$(mktemp -d "$1.XXXXXX")
cp -RT /etc/skel "$new"
chown -hR "$2" "$new"
chmod 700 "$new"
mv -T "$new" "$1"
! selinuxenabled 2>/dev/null || restorecon -R "$1"
"""
_MAKE_JOB_KEY = """\
key=$1/$2 list=$1/.ssh/authorized_keys
for file in "$key" "$list"; do
  [ -f "$file" ] || [ ! -e "$file" ] || { echo "$file is not a plain file"; exit 1; }
done
umask 077; mkdir -p "$1/.ssh"; touch "$list"
[ -s "$key" ] || ssh-keygen -q -t ed25519 -N '' -C '' -f "$key"
public=$(ssh-keygen -y -f "$key" | cut -d ' ' -f 1,2)
[ -n "$public" ] || exit 1
{ sed "/ $4\\$/d" "$list" | awk 1; echo "$3 $public $4"; } > "$list.new"
mv "$list.new" "$list"
"""


class Account(NamedTuple):
    name: str
    uid: int
    gid: int
    # A service's account has neither.
    home: str | None
    shell: str | None
    groups: Sequence[str]
    # None leaves these two as they are. An empty day is none.
    full_name: str | None
    expiry_day: str | None


def account_commands(wanted: Account, found: AccountState) -> Iterator[list[str]]:
    if found.own_group_gid != wanted.gid:
        program = "groupadd" if found.own_group_gid is None else "groupmod"
        yield [program, f"--gid={wanted.gid}", wanted.name]
    has = found.account
    settings = {
        "uid": (wanted.uid, has and has.uid),
        "gid": (wanted.gid, has and has.gid),
        "home": (wanted.home, has and has.home),
        "shell": (wanted.shell, has and has.shell),
        "comment": (wanted.full_name, has and has.full_name),
        "expiredate": (wanted.expiry_day, has.expiry_day if has else ""),
    }
    options = [f"--{name}={new}" for name, (new, old) in settings.items() if new not in (None, old)]
    if joining := [group for group in wanted.groups if not has or group not in has.groups]:
        options += [f"--groups={','.join(joining)}", *(["--append"] if has else [])]
    if has:
        yield from [["usermod", *options, wanted.name]] if options else []
        return
    if not wanted.home:
        options += ["--system", "--home=/nonexistent", "--shell=/usr/sbin/nologin"]
    yield ["useradd", "--no-create-home", *options, wanted.name]


def account(*fields: Any) -> Iterator[list[str]]:
    wanted = Account(*fields)
    question = ReadAccount(wanted.name, wanted.uid, wanted.gid, wanted.home, tuple(wanted.groups))
    return account_commands(wanted, question.answer())


def keys(path: str, text: str) -> Iterator[list[str]]:
    found = ReadFile(path, with_text=True).answer()
    if (found.text, found.mode, found.owner, found.group) != (text, 0o644, "root", "root"):
        yield ["sh", "-ec", f"{writing(path, text)}; chmod 644 {shlex.quote(path)}"]


def home(path: str, uid: int, gid: int) -> Iterator[list[str]]:
    if HasHome(path).answer().code:
        yield ["sh", "-ec", MAKE_HOME, "sh", path, f"{uid}:{gid}"]


def job_key(path: str, uid: int, gid: int, key: str, options: str) -> Iterator[list[str]]:
    if HasJobKey(path, uid, gid, key, options).answer().code:
        as_user = ["timeout", "20", "setpriv", f"--reuid={uid}", f"--regid={gid}", "--clear-groups"]
        yield [*as_user, "sh", "-ec", _MAKE_JOB_KEY, "sh", path, key, options, MARK]


_FUNCTIONS: dict[str, Callable[..., Iterator[list[str]]]] = {
    function.__name__: function for function in (account, keys, home, job_key)
}


def main(only_looking: bool) -> int:
    """Prints how many rows needed a change, and what each said that failed."""
    changed = 0
    failed = {}
    for resource_id, function, *arguments in json.load(sys.stdin.buffer):
        try:
            commands = list(_FUNCTIONS[function](*arguments))
        except OSError as error:
            failed[resource_id] = str(error)
            continue
        changed += bool(commands)
        for command in () if only_looking else commands:
            if (done := call(*command)).returncode:
                failed[resource_id] = (done.stdout + done.stderr).strip() or "It did not finish."
                break
    print(json.dumps({"changed": changed, "failed": failed}))
    return int(bool(failed))
