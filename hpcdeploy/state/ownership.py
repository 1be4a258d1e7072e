"""Each host's list of what hpcdeploy made there.

A record is written before the things that it lists, and is named after its content. A run that is
killed, or that knows nothing of the host's past, can therefore only add to the list.
"""

import hashlib
import json
import posixpath
import shlex

from hpcdeploy.state.parts import Part
from hpcdeploy.state.resources import LOCKED_DAY, Block, Command, File, Secret, Service, User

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
    )


def claim(part: Part, folder: str) -> Command | None:
    """Keeps the originals of the files that the part takes over, then records the part."""
    undo = {r.id: r.undo for r in part.resources if isinstance(r, Command) and r.undo}
    owned = [
        r
        for r in part.resources
        if isinstance(r, File | Secret | Block | User | Service) or r.id in undo
    ]
    if not owned:
        return None
    content = {
        "format": FORMAT,
        "component": part.component,
        "resources": [resource.id for resource in owned],
    }
    text = json.dumps(content | ({"undo": undo} if undo else {}), ensure_ascii=False, indent=1)
    record = (
        f"{folder}/owned/{part.component}-{hashlib.sha256(text.encode()).hexdigest()[:12]}.json"
    )
    # Not on shared storage, where what one host finds may be what another has just written.
    keep = "".join(
        f"keep {r.kind} {r.name}\n"
        for r in owned
        if isinstance(r, File | Secret | Block) and not r.storage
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
    script = {
        "block": f"[ ! -e {target} ] || sed -i '/^{Block.BEGIN}$/,/^{Block.END}$/d' {target}",
        "user": f"! id {target} >/dev/null 2>&1 || usermod --expiredate {LOCKED_DAY} {target}",
        "service": f"! systemctl cat {target} >/dev/null 2>&1 || systemctl disable --now {target}",
    }.get(kind, f"{restore}; else rm -f {target}; fi")
    disturbs = kind == "service" or bool(undo and undo.startswith(DISTURBS))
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
