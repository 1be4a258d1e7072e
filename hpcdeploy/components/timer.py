"""Work that recurs on a host. systemd starts it, so that nothing of ours stays running."""

from collections.abc import Iterator

from hpcdeploy.components.component import Site, template
from hpcdeploy.state.resources import File, Resource, Service


def timer(
    site: Site, name: str, seconds: int, *, what: str, command: str, condition: str = "true"
) -> Iterator[Resource]:
    service = template("timer.service", what=what, command=command, condition=condition)
    files = (
        File(name=f"/etc/systemd/system/{name}.service", content=service.encode()),
        File(
            name=f"/etc/systemd/system/{name}.timer",
            content=template("timer", seconds=seconds).encode(),
        ),
    )
    yield from files
    inputs = tuple(file.name for file in files)
    yield Service(name=f"{name}.timer", stamp=site.stamp(name), inputs=inputs, cost="live")
