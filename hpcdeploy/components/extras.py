"""The site's own packages, files and playbooks."""

import hashlib
import os
import posixpath
import shlex
import stat
from collections.abc import Iterator
from pathlib import Path

from hpcdeploy.components.component import (
    Site,
    component,
    folder_if_missing,
    named_packages,
    shared_by_hosts,
    site_file,
)
from hpcdeploy.spec.cluster import Host
from hpcdeploy.state.resources import Command, File, Folder, Playbook, Resource


@component("base", "site", keys=("extras",))
def extras(site: Site, host: Host) -> Iterator[Resource]:
    cluster = site.cluster
    own = [name for name in sorted(cluster.spec.extras) if host.name in _hosts(site, name)]
    yield from named_packages(
        host, (package for name in own for package in cluster.spec.extras[name].packages)
    )
    for name in own:
        for path, given in sorted(cluster.spec.extras[name].folders.items()):
            parent = posixpath.dirname(path)
            yield folder_if_missing(parent, cluster.storage_of(host, parent))
            yield Folder(
                name=path,
                mode=0o755 if given.mode is None else given.mode,
                owner=given.owner,
                group=given.group or given.owner,
                storage=cluster.storage_of(host, path),
                needs_adopt=True,
            )
    paths = [(name, path) for name in own for path in sorted(cluster.spec.extras[name].files)]
    for folder in sorted({posixpath.dirname(path) for _, path in paths}):
        yield folder_if_missing(folder, cluster.storage_of(host, folder))
    yield from (_file(site, name, path, cluster.storage_of(host, path)) for name, path in paths)
    files = {path: cluster.spec.extras[name].files[path].reload for name, path in paths}
    for unit in sorted(set(filter(None, files.values()))):
        contents = [(name, path) for name, path in paths if files[path] == unit]
        yield _reload(site, unit, tuple(contents))
    for name in own:
        yield from _playbooks(site, name)


@shared_by_hosts
def _hosts(site: Site, name: str) -> frozenset[str]:
    return site.cluster.names(site.cluster.spec.extras[name].nodes)


@shared_by_hosts
def _file(site: Site, name: str, path: str, storage: str | None) -> File:
    given = site.cluster.spec.extras[name].files[path]
    content, mode = site_file(site, given.source)
    mode = mode if given.mode is None else given.mode
    is_public = mode & site_file(site, given.source)[1] & stat.S_IROTH
    is_short_text = len(content) < 2**16 and content.decode(errors="ignore").encode() == content
    return File(
        name=path,
        content=content,
        mode=mode,
        owner=given.owner,
        storage=storage,
        private=not (is_public and is_short_text) or b"\0" in content,
        test=given.validate_with,
    )


@shared_by_hosts
def _reload(site: Site, unit: str, files: tuple[tuple[str, str], ...]) -> Command:
    """A stamp and not a handler, which a killed run would lose."""
    digests = "".join(_file(site, name, path, None).sha256 for name, path in files)
    digest = hashlib.sha256(digests.encode()).hexdigest()
    stamp = site.stamp(f"reload-{unit}")
    return Command(
        name=f"reload {unit}",
        guard=f'[ "$(cat {stamp} 2>/dev/null)" = {digest} ] || ! echo "its files have changed"',
        script=f"systemctl daemon-reload; systemctl try-reload-or-restart {unit}\n"
        f"umask 077; mkdir -p {posixpath.dirname(stamp)}; echo {digest} > {stamp}",
        cost="restart",
        remedy=f"Look at `journalctl -u {unit}`.",
    )


@shared_by_hosts
def _playbooks(site: Site, name: str) -> tuple[Command, ...]:
    cluster, extra, commands = site.cluster, site.cluster.spec.extras[name], list[Command]()
    for playbook in extra.playbooks:
        digest = hashlib.sha256()
        for top in map(cluster.local_path, (playbook, *extra.inputs)):
            for file in filter(Path.is_file, (top, *sorted(top.rglob("*")))):
                digest.update(
                    b"%s\0%s"
                    % (bytes(file.relative_to(top)), hashlib.sha256(file.read_bytes()).digest())
                )
        stamp = site.stamp(f"playbook-{name}-{hashlib.sha256(playbook.encode()).hexdigest()[:8]}")
        due = shlex.quote(f"{playbook} has not run as it is now")
        commands.append(
            Playbook(
                name=f"playbook {len(commands) + 1} of {name}",
                guard=f'[ "$(cat {stamp} 2>/dev/null)" = {digest.hexdigest()} ] || ! echo {due}',
                script=f"mkdir -p {posixpath.dirname(stamp)}; echo {digest.hexdigest()} > {stamp}",
                path=os.path.relpath(cluster.local_path(playbook), cluster.folder),
                remedy="Mend the playbook. It runs again on all these hosts.",
            )
        )
    return tuple(commands)
