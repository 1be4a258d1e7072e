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
    ResourceId,
    Secret,
    Service,
    User,
    UserGroup,
)

FORMAT = 1
SUPERSEDING = "forget older records"
# The first line of an `undo` that running jobs would not survive.
DISTURBS = "# This disturbs jobs.\n"
# Units that only start other units. No job depends on them as on a daemon.
TRIGGERS = (".timer", ".socket", ".path")


def records_pattern(folder: str) -> str:
    return f"{folder}/owned/*.json"


def component_of(record_path: str) -> str:
    return posixpath.basename(record_path).rpartition("-")[0]


def can_remove(resource_id: ResourceId) -> bool:
    """A later release may have recorded a kind that this one does not know."""
    return resource_id.kind in (
        "file",
        "secret",
        "block",
        "user",
        "service",
        "command",
        "membership",
        "expiry",
    )


def may_be_called(part: Part, resource_id: ResourceId) -> bool:
    """Slurm calls a script until it has read the new slurm.conf, which comes later in a run.

    A missing one fails the job and drains the node, so the scripts stay while the host runs Slurm.
    """
    is_script = resource_id.kind == "file" and resource_id.name.startswith("/etc/slurm/")
    return part.component == "job_hooks" and bool(part.resources) and is_script


def ids(resource: Resource) -> list[ResourceId]:
    """Its own, and those of what comes with it."""
    if not isinstance(resource, User | UserGroup):
        return [resource.id]
    given = grants.of(resource) if isinstance(resource, User) else []
    return [resource.id, *given, *(number.id for number in grants.numbers(resource))]


def claim(
    component: str, resources: Sequence[Resource], folder: str, kept: Sequence[str] = ()
) -> Command | None:
    """Keeps the originals of the files that the part takes over, then records the part.

    `kept` are the ids of earlier records that are neither declared nor removed.
    """
    undo = {r.id: r.undo for r in resources if isinstance(r, Command) and r.undo}
    owned = [
        r
        for r in resources
        if isinstance(r, File | Secret | Block | User | UserGroup | Service) or r.id in undo
    ]
    if not owned and not kept:
        return None
    content = {
        "format": FORMAT,
        "component": component,
        "resources": [*(id for resource in owned for id in ids(resource)), *kept],
    }
    text = json.dumps(content | ({"undo": undo} if undo else {}), ensure_ascii=False, indent=1)
    record = f"{folder}/owned/{component}-{hashlib.sha256(text.encode()).hexdigest()[:12]}.json"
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
    return Command(
        name=f"record {component}", guard=f"test -e {record}", script=script, repeatable=True
    )


def _undoing(resource_id: ResourceId, folder: str) -> str:
    target = shlex.quote(resource_id.name)
    match resource_id.kind:
        case "membership":
            user, group = map(shlex.quote, grants.Membership.of(resource_id))
            return (
                f"if grep ^{group}: /etc/group | cut -d: -f4 | tr , '\\n' | grep -qxF {user}; "
                f"then gpasswd -d {user} {group}; fi"
            )
        case "expiry":
            return f"! id {target} >/dev/null 2>&1 || usermod --expiredate '' {target}"
        case "user":
            return f"! id {target} >/dev/null 2>&1 || usermod --expiredate {LOCKED_DAY} {target}"
        case "block":
            return f"[ ! -e {target} ] || sed -i '/^{Block.BEGIN}$/,/^{Block.END}$/d' {target}"
        case "service":
            return f"! systemctl cat {target} >/dev/null 2>&1 || systemctl disable --now {target}"
    original = shlex.quote(f"{folder}/originals{resource_id.name}")
    # A site's munge key that was adopted is the cluster's key still.
    unless_live = f"! cmp -s {original} {target} || rm {original}\n"
    return (unless_live if resource_id.kind == "secret" else "") + (
        f"if [ -e {original} ] || [ -L {original} ]; "
        f"then cp -aT --remove-destination {original} {target}; else rm -f {target}; fi"
    )


def removal(resource_id: ResourceId, folder: str, undo: str | None = None) -> Command:
    """Undoes an owned resource. Data stays: a user is locked, and a replaced file comes back."""
    is_daemon = resource_id.kind == "service" and not resource_id.name.endswith(TRIGGERS)
    return Command(
        name=f"remove {resource_id}",
        guard="false",
        script=undo or _undoing(resource_id, folder),
        disturbs_jobs=is_daemon or bool(undo and undo.startswith(DISTURBS)),
    )


def forget(records: list[str], folder: str, removed: Sequence[ResourceId]) -> Command:
    """Drops the records that list removed resources, and the originals that have been put back."""
    originals = [f"{folder}/originals{id.name}" for id in removed if id.kind in ("file", "secret")]
    return Command(
        name="forget what was removed",
        guard="false",
        script=shlex.join(["rm", "-f", *records, *originals]),
    )


def supersede(records: list[str]) -> Command:
    """Drops records that a later one has taken the place of."""
    return Command(name=SUPERSEDING, guard="false", script=shlex.join(["rm", "-f", *records]))
