"""Writes what deploy.py reads, from the resources that hpcdeploy would apply."""

import itertools
import json
import shlex
from pathlib import Path

from hpcdeploy.agent.changes import accounts
from hpcdeploy.envs import cache
from hpcdeploy.playbooks.users import row
from hpcdeploy.remote.packer import pack
from hpcdeploy.state import resources as r
from hpcdeploy.state.parts import STAGES, Part, write_once


def write(parts: list[Part], folder: Path) -> None:
    numbers = itertools.count()

    def stored(content: bytes) -> str:
        (path := folder / f"file{next(numbers)}").write_bytes(content)
        return str(path)

    def step(resource: r.Resource) -> dict:
        fields = {
            key: own for key, own in vars(resource).items() if isinstance(own, str | int | None)
        }
        match resource:
            case r.File():
                source = resource.content is not None and stored(resource.content)
                return fields | {"operation": "file", "source": source}
            case r.Home() | r.JobKey():
                # The agent has their guards, in the program that makes them.
                program = f"{pack(accounts.__name__)}sys.exit(main(False))"
                rows = shlex.quote(json.dumps([row(resource)]))
                script = f"printf %s {rows} | python3 -Ic {shlex.quote(program)}"
                return {"operation": "script", "guard": "false", "script": script, "uploads": []}
            case r.Command():
                sources = {}
                if payload := resource.payload:
                    sources = {name: stored(body) for name, body in payload.files}
                    sources |= {own.name: str(cache.path_of(own)) for own in payload.downloads}
                return fields | {
                    "operation": "script",
                    "is_python": isinstance(resource, r.Program),
                    "uploads": [(own, f"{payload.folder}/{name}") for name, own in sources.items()],
                }
            case r.Service():
                scripts = {"guard": resource.guard, "await_ready": resource.await_ready}
                return fields | scripts | {"operation": "service"}
        return fields | {"operation": resource.kind}

    def steps(resources: tuple[r.Resource, ...]):
        for kind, run in itertools.groupby(resources, lambda resource: resource.kind):
            if kind == "package":
                packages = list(run)
                yield {
                    "operation": "packages",
                    "names": [package.name for package in packages],
                    "stays_stopped": any(package.stays_stopped for package in packages),
                }
            else:
                yield from map(step, run)

    hosts: dict[tuple, list[str]] = {}
    for part in write_once(sorted(parts, key=lambda part: STAGES.index(part.stage))):
        if part.resources:
            hosts.setdefault((part.stage, part.component, part.resources), []).append(part.host)
    state = [
        {"name": component, "hosts": own, "steps": list(steps(resources))}
        for (_, component, resources), own in hosts.items()
    ]
    (folder / "state.json").write_text(json.dumps(state))
