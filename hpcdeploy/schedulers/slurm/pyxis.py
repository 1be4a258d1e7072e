"""`containers: pyxis`: `srun --container-image`, through NVIDIA's Pyxis and Enroot."""

from collections.abc import Iterator

from hpcdeploy.agent.changes import pyxis as on_host
from hpcdeploy.components.component import (
    NOTICE,
    Site,
    component,
    shared_by_hosts,
    template,
)
from hpcdeploy.components.program import program
from hpcdeploy.schedulers.slurm import conf, packages
from hpcdeploy.spec.cluster import Group, Host
from hpcdeploy.state.resources import Command, File, Folder, Package, Resource

PACKAGE = "nvslurm-plugin-pyxis"
# A shell and nothing else, for the check.
TEST_IMAGE = "/usr/local/share/hpcdeploy/pyxis-test.sqsh"
_ENROOT = "/etc/enroot"
_REMEDY = (
    "Build Pyxis against this Slurm, and put it with Enroot into a repository "
    "under `packages.repositories`."
)


@component("scheduler", "controller")
def pyxis(site: Site, host: Host) -> Iterator[Resource]:
    if conf.has_pyxis(site.cluster) and host.has("controller", "login", "compute"):
        yield from _of_group(site, host.group)


@shared_by_hosts
def _of_group(site: Site, group: Group) -> tuple[Resource, ...]:
    cluster = site.cluster
    assert group.system
    installer = group.system.installer
    release = conf.release(cluster, group)
    # Without the capabilities, a user cannot import an image from a registry.
    others = ["enroot", "enroot+caps"]
    if group.spec.gpus and cluster.connection != "lab":
        others.append("libnvidia-container-tools")
    libraries = f"/usr/lib/{group.arch}-linux-gnu" if installer == "apt" else "/usr/lib64"
    plugin = f"{libraries}/slurm/spank_pyxis.so"
    client = packages.client(cluster, group.system)
    ask_version = {
        "apt": ["dpkg-query", "-Wf", "${Version}", client],
        "dnf": ["rpm", "-q", "--qf", "%{VERSION}", client],
    }[installer]
    scratch = group.managed_scratch if "compute" in group.spec.roles else None
    # By default an image is imported into /run, which is memory.
    options = f" runtime_path={scratch}/jobs/pyxis" if scratch else ""
    return (
        *(Package(name=name, installer=installer, remedy=_REMEDY) for name in others),
        Package(name=PACKAGE, installer=installer, plugin_of=release, remedy=_REMEDY),
        program(
            on_host.suits,
            plugin,
            release,
            ask_version,
            name="Pyxis for this Slurm",
            remedy=f"Install a {PACKAGE} that was built against this Slurm.",
        ),
        *(_for_jobs(site, group, scratch) if scratch else ()),
        # Last, since Slurm loads the plugin from here on.
        Folder(name=conf.PLUGINS),
        File(
            name=f"{conf.PLUGINS}/pyxis.conf",
            content=f"# {NOTICE}\nrequired {plugin}{options}\n".encode(),
            needs_adopt=True,
        ),
    )


def _for_jobs(site: Site, group: Group, scratch: str) -> Iterator[Resource]:
    yield Folder(name=f"{scratch}/jobs/pyxis")
    yield File(
        name=f"{_ENROOT}/enroot.conf.d/50-hpcdeploy.conf",
        content=template("enroot.conf", scratch=scratch).encode(),
    )
    shares = template(
        "enroot-hook.sh", scratch=scratch, task_prolog=conf.setting(site.cluster, "TaskProlog")
    )
    yield File(name=f"{_ENROOT}/hooks.d/40-hpcdeploy.sh", content=shares.encode(), mode=0o755)
    for hook in ("50-slurm-pmi.sh", "50-slurm-pytorch.sh"):
        text = f"#!/bin/sh\n# {NOTICE}\nexec /usr/share/enroot/hooks.d/{hook}\n"
        yield File(
            name=f"{_ENROOT}/hooks.d/{hook}", content=text.encode(), mode=0o755, needs_adopt=True
        )
    if not group.spec.gpus:
        # NVIDIA's images ask for all GPUs, and would not start.
        yield File(
            name=f"{_ENROOT}/environ.d/50-hpcdeploy.env", content=b"NVIDIA_VISIBLE_DEVICES=void\n"
        )
    yield Command(
        name="image for the check of containers",
        guard=f"[ -s {TEST_IMAGE} ] || ! echo 'is yet to be made'",
        script=template("pyxis-test-image.sh", image=TEST_IMAGE),
        undo=f"rm -f {TEST_IMAGE}",
    )
