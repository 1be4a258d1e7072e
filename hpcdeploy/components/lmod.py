"""The `module` command."""

from collections.abc import Iterator

from hpcdeploy.agent.changes.answer import GuardAnswer
from hpcdeploy.components.component import Site, component, packages, system_of
from hpcdeploy.spec.cluster import Host
from hpcdeploy.state.resources import Command, Resource


@component("base")
def lmod(site: Site, host: Host) -> Iterator[Resource]:
    if (site.cluster.spec.environments or site.cluster.spec.images) and host.has(
        "controller", "login", "compute"
    ):
        yield from packages(host, "lmod")
        if system_of(host).installer == "dnf":
            # Environment Modules outranks it, and cannot read our modules. Lmod reads both kinds.
            yield Command(
                name="Lmod as the `module` command",
                guard=(
                    "readlink -m /etc/profile.d/modules.sh | grep -q /Modules/ || exit 0\n"
                    f"{GuardAnswer('Environment Modules', replaces=True).echo()}; exit 1"
                ),
                script="alternatives --set modules.sh /usr/share/lmod/lmod/init/profile",
                needs_adopt=True,
            )
