"""The socket through which a job has its node's health check run now."""

from collections.abc import Iterator

from hpcdeploy.agent.watch.health import SOCKET
from hpcdeploy.components.component import Site, template
from hpcdeploy.state.resources import File, Resource, Service

_UNIT = "hpcdeploy-check"


def check_socket(site: Site, health_check: str) -> Iterator[Resource]:
    texts = {
        f"{_UNIT}.socket": template("job-check.socket", path=SOCKET),
        f"{_UNIT}@.service": template("job-check.service", command=f"{health_check} for-job"),
    }
    files = [
        File(name=f"/etc/systemd/system/{name}", content=text.encode())
        for name, text in texts.items()
    ]
    yield from files
    inputs = tuple(file.name for file in files)
    yield Service(name=f"{_UNIT}.socket", stamp=site.stamp(_UNIT), inputs=inputs, cost="live")
