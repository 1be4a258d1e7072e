"""What a component is: a pure function from the cluster and a host to resources."""

import shlex
import stat
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, wraps
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import jinja2

from hpcdeploy.catalog import System
from hpcdeploy.envs.lockfile import Lock
from hpcdeploy.spec.cluster import Cluster, Host
from hpcdeploy.spec.models.base import Section
from hpcdeploy.spec.scheduler_folders import packages_of, units
from hpcdeploy.state.parts import Stage, state_folder
from hpcdeploy.state.resources import HOST, Command, Package, Resource

NOTICE = "Written by hpcdeploy from the cluster file. Edits here are undone."
_P = ParamSpec("_P")
_T = TypeVar("_T")
# Every file has a name.
_KEYS = {"network": "networks", "base": "name"}


@dataclass(frozen=True)
class Site:
    cluster: Cluster
    locks: Mapping[str, Lock]
    # Partitions that stay, closed, until their jobs have ended.
    closing: Mapping[str, str] = field(default_factory=dict)
    memo: dict[Hashable, Any] = field(default_factory=dict)

    def stamp(self, service: str) -> str:
        return f"{state_folder(self.cluster)}/started/{service}"


def shared_by_hosts(
    make: Callable[Concatenate[Site, _P], _T],
) -> Callable[Concatenate[Site, _P], _T]:
    """Compute once what many hosts get, so that the work grows with the number of hosts and not
    with its square.
    """

    @wraps(make)
    def remembered(site: Site, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        key = (make, args, tuple(kwargs.items()))
        if key not in site.memo:
            site.memo[key] = make(site, *args, **kwargs)
        made: _T = site.memo[key]
        return made

    return remembered


Wants = Callable[[Site, Host], Iterable[Resource]]


@dataclass(frozen=True)
class Component:
    name: str
    section: Section
    first_stage: Stage
    wants: Wants
    # The keys of the file that declare it, if not its section's. With none of them, it is left
    # alone.
    keys: tuple[str, ...] = ()
    # The `scheduler.kind` that it belongs to. Under another, hosts need none of it.
    scheduler: str | None = None

    def resources(self, site: Site, host: Host) -> Iterable[Resource]:
        return self.wants(site, host) if self.scheduler in (None, site.cluster.scheduler) else ()

    def stage(self, host: Host) -> Stage:
        return (
            "nodes"
            if self.first_stage == "controller" and not host.has("controller")
            else self.first_stage
        )

    def is_declared(self, cluster: Cluster) -> bool:
        """A section that the file omits is left alone."""
        given = cluster.spec.model_fields_set | {
            k for g in cluster.spec.nodes.values() for k in g.model_fields_set
        }
        return not given.isdisjoint(self.keys or [_KEYS.get(self.section, self.section)])


def component(
    section: Section, stage: Stage = "base", keys: tuple[str, ...] = ()
) -> Callable[[Wants], Component]:
    """With the stage `controller`, the other hosts follow in `nodes`."""
    return lambda wants: Component(wants.__name__, section, stage, wants, keys)


def packages(host: Host, *purposes: str) -> list[Package]:
    return named_packages(
        host, (name for purpose in purposes for name in packages_of(system_of(host))[purpose])
    )


def named_packages(host: Host, names: Iterable[str]) -> list[Package]:
    return [
        Package(name=name, installer=system_of(host).installer) for name in dict.fromkeys(names)
    ]


def system_of(host: Host) -> System:
    assert host.group.system, "deploy.support refuses hosts that need packages and have no `os`"
    return host.group.system


def folder_if_missing(path: str, storage: str | None = None) -> Command:
    """Not a Folder, which the rendered tree would give its mode."""
    guard = f"[ -d {path} ] || ! echo 'does not exist'"
    return Command(
        name=f"make {path}", guard=guard, script=f"umask 022; mkdir -p {path}", storage=storage
    )


def ini(sections: Mapping[str, Mapping[str, object]], equals: str = "=") -> bytes:
    lines = [f"# {NOTICE}"]
    for name, keys in sections.items():
        lines += [
            f"[{name}]",
            *(f"{key}{equals}{value}" for key, value in keys.items() if value is not None),
            "",
        ]
    return "\n".join(lines).encode()


def _lua(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


@cache
def _templates() -> jinja2.Environment:
    package = Path(__file__).parents[1]
    folders = [package / "components/templates", *package.glob("schedulers/*/templates")]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folders),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters.update(sh=shlex.quote, lua=_lua)
    environment.globals.update(host=HOST, notice=NOTICE, node_units=units("node"))
    return environment


def template(name: str, /, **values: object) -> str:
    return _templates().get_template(f"{name}.j2").render(values)


def site_file(site: Site, given: str) -> tuple[bytes, int]:
    """The content of a file that the cluster file names, and its mode on hosts.

    Those who may not read the source get no right to the copy.
    """
    path = site.cluster.local_path(given)
    content = path.read_bytes()
    source = path.stat().st_mode
    mode = 0o755 if source & stat.S_IXUSR or content.startswith(b"#!") else 0o644
    if not source & stat.S_IRGRP:
        mode &= ~stat.S_IRWXG
    if not source & stat.S_IROTH:
        mode &= ~stat.S_IRWXO
    return content, mode
