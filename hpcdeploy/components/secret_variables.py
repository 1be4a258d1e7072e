"""Variables whose values lie on the controller. A login exports those that its user may read."""

from collections.abc import Iterator

from hpcdeploy.components.component import Site, component, template
from hpcdeploy.spec.cluster import Host
from hpcdeploy.state.resources import File, Folder, Resource, Secret

FOLDER = "/etc/hpcdeploy/variables"


# Late, since the groups have to be there.
@component("base", "site")
def secret_variables(site: Site, host: Host) -> Iterator[Resource]:
    wanted, controller = site.cluster.spec.secret_variables, site.cluster.controller
    if not wanted or not controller or not host.has("controller", "login", "compute"):
        return
    yield from (Folder(name="/etc/hpcdeploy"), Folder(name=FOLDER))
    for name, secret in sorted(wanted.items()):
        yield Secret(
            name=f"{FOLDER}/{name}",
            controller=controller.name,
            source=secret.file,
            mode=0o440,
            group=secret.group,
            remedy=(
                f"Check that {controller.name} has {secret.file}, "
                f"and that the host has the group {secret.group}."
            ),
        )
    script = template("secret-variables.sh", folder=FOLDER, names=sorted(wanted))
    yield File(name="/etc/profile.d/hpcdeploy-secret-variables.sh", content=script.encode())
