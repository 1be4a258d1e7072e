"""Each host's list of what hpcdeploy made there.

A record is written before the things that it lists, and is named after its content. A run that is
killed, or that knows nothing of the host's past, can therefore only add to the list.
"""

import hashlib
import json
import posixpath
import shlex
from collections.abc import Sequence

from hpcdeploy.state import grants
from hpcdeploy.state.parts import Part
from hpcdeploy.state.resources import (
    LOCKED_DAY,
    Block,
    Command,
    File,
    Resource,
    Secret,
    Service,
    User,
    UserGroup,
)

FORMAT = 1
# The first line of an `undo` that running jobs would not survive.
DISTURBS = "# This disturbs jobs.\n"


def records_pattern(folder: str) -> str:
    return f"{folder}/owned/*.json"


def component_of(record_path: str) -> str:
    return posixpath.basename(record_path).rpartition("-")[0]


def can_remove(resource_id: str) -> bool:
    """A later release may have recorded a kind that this one does not know."""
    return resource_id.partition(":")[0] in (
        "file",
        "secret",
        "block",
        "user",
        "service",
        "command",
        "membership",
        "expiry",
    )


def ids(resource: Resource) -> list[str]:
    """Its own, and those of what comes with it."""
    if isinstance(resource, User):
        return [resource.id, *grants.of(resource), *grants.numbers(resource)]
    if isinstance(resource, UserGroup):
        return [resource.id, *grants.numbers(resource)]
    return [resource.id]


def claim(part: Part, folder: str, kept: Sequence[str] = ()) -> Command | None:
    """Keeps the originals of the files that the part takes over, then records the part.

    `kept` are the ids of earlier records that are neither declared nor removed.
    """
    undo = {r.id: r.undo for r in part.resources if isinstance(r, Command) and r.undo}
    owned = [
        r
        for r in part.resources
        if isinstance(r, File | Secret | Block | User | UserGroup | Service) or r.id in undo
    ]
    if not owned and not kept:
        return None
    content = {
        "format": FORMAT,
        "component": part.component,
        "resources": [*(id for resource in owned for id in ids(resource)), *kept],
    }
    text = json.dumps(content | ({"undo": undo} if undo else {}), ensure_ascii=False, indent=1)
    record = (
        f"{folder}/owned/{part.component}-{hashlib.sha256(text.encode()).hexdigest()[:12]}.json"
    )
    # Not on shared storage, where what one host finds may be what another has just written.
    keep = "".join(
        f"keep {r.kind} {r.name}\n"
        for r in owned
        if isinstance(r, File | Secret | Block) and not r.storage and not grants.holder(r.id)
    )
    script = (
        f"umask 022; mkdir -p {folder}/owned\n"
        "keep() {\n"
        f'  if [ -e "$2" ] && ! grep -qsF "\\"$1:$2\\"" {records_pattern(folder)}; then\n'
        f'    (umask 077; mkdir -p "{folder}/originals${{2%/*}}"); '
        f'cp -aT "$2" "{folder}/originals$2"\n'
        "  fi\n"
        "}\n"
        f"{keep}"
        f"new=$(mktemp {record}.XXXXXX)\n"
        f'printf "%s\\n" {shlex.quote(text)} > "$new"; chmod 644 "$new"; mv "$new" {record}\n'
    )
    return Command(name=f"record {part.component}", guard=f"test -e {record}", script=script)


def removal(resource_id: str, folder: str, undo: str | None = None) -> Command:
    """Undoes an owned resource. Data stays: a user is locked, and a replaced file comes back."""
    kind, _, name = resource_id.partition(":")
    target, original = shlex.quote(name), shlex.quote(f"{folder}/originals{name}")
    restore = (
        f"if [ -e {original} ] || [ -L {original} ]; "
        f"then cp -aT --remove-destination {original} {target}"
    )
    user, _, group = map(shlex.quote, name.partition(":"))
    script = {
        "membership": (
            f"if grep ^{group}: /etc/group | cut -d: -f4 | tr , '\\n' | grep -qxF {user}; "
            f"then gpasswd -d {user} {group}; fi"
        ),
        "expiry": f"! id {target} >/dev/null 2>&1 || usermod --expiredate '' {target}",
        "block": f"[ ! -e {target} ] || sed -i '/^{Block.BEGIN}$/,/^{Block.END}$/d' {target}",
        "user": f"! id {target} >/dev/null 2>&1 || usermod --expiredate {LOCKED_DAY} {target}",
        "service": f"! systemctl cat {target} >/dev/null 2>&1 || systemctl disable --now {target}",
    }.get(kind, f"{restore}; else rm -f {target}; fi")
    is_daemon = kind == "service" and not name.endswith(".timer")
    disturbs = is_daemon or bool(undo and undo.startswith(DISTURBS))
    return Command(
        name=f"remove {resource_id}", guard="false", script=undo or script, disturbs_jobs=disturbs
    )


def forget(records: list[str], folder: str, removed: list[str]) -> Command:
    """Drops the records that list removed resources, and the originals that have been put back."""
    originals = [
        f"{folder}/originals{id.partition(':')[2]}"
        for id in removed
        if id.startswith(("file:", "secret:"))
    ]
    return Command(
        name="forget what was removed",
        guard="false",
        script=shlex.join(["rm", "-f", *records, *originals]),
    )
