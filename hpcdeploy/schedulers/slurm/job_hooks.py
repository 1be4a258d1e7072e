"""The programs that Slurm runs on a node around each job, and at intervals."""

import shlex
from collections.abc import Iterator

from hpcdeploy.components.component import Site, component, shared_by_hosts, template
from hpcdeploy.schedulers.slurm import conf
from hpcdeploy.schedulers.slurm.conf import FOLDER, HEALTH_CHECK
from hpcdeploy.schedulers.slurm.healing import health_check
from hpcdeploy.schedulers.slurm.restarts import restarts
from hpcdeploy.spec.cluster import Group, Host
from hpcdeploy.spec.traffic import cluster_variables
from hpcdeploy.state.resources import File, Folder, Resource


@component("scheduler")
def job_hooks(site: Site, host: Host) -> Iterator[Resource]:
    """They are in place before slurm.conf names them: Slurm drains a node that lacks one."""
    if host.has("compute", "controller"):
        yield Folder(name=FOLDER)
    if host.has("controller"):
        yield from restarts(site, host)
    if host.has("compute"):
        yield from health_check(site, host)
        yield from _scripts(site, host.group)
        yield _forgetting_jobs(site)


@shared_by_hosts
def _scripts(site: Site, group: Group) -> tuple[File, ...]:
    scratch = group.managed_scratch
    scripts = {}
    before = []
    after = []
    if site.cluster.health_interval:
        before.append(_clearing_pmix(site))
        before.append(f"{HEALTH_CHECK} before-job")
    if conf.has_task_prolog(site.cluster):
        values = {"own": group.spec.variables, "inherited": _inherited(site), "scratch": scratch}
        values["containers"] = conf.has_pyxis(site.cluster)
        for name in ("task-variables", "scratch-prolog", "scratch-epilog"):
            scripts[name] = template(f"{name}.sh", **values)
    if scratch:
        before.append(f"{FOLDER}/scratch-prolog")
        after.append(f"{FOLDER}/scratch-epilog")
    if site.cluster.health_interval:
        after.append(f"{HEALTH_CHECK} after-job")
    own = conf.site_settings(site.cluster)
    scripts["job-prolog"] = template("job-hook.sh", first=before, own=own.get("prolog"), last=[])
    scripts["job-epilog"] = template("job-hook.sh", first=[], own=own.get("epilog"), last=after)
    return tuple(
        File(
            name=f"{FOLDER}/{name}",
            content=text.encode(),
            mode=0o755,
            private=name == "task-variables",
            # A site may have given its own scripts these names.
            needs_adopt=name in ("job-prolog", "job-epilog"),
        )
        for name, text in scripts.items()
    )


def _spool(site: Site) -> str:
    return conf.setting(site.cluster, "SlurmdSpoolDir") or "/var/spool/slurmd"


@shared_by_hosts
def _forgetting_jobs(site: Site) -> File:
    """No job outlives a boot, but slurmd's list of the jobs that it has begun does. If one of them
    came back to the node, slurmd would run no prolog for it.
    """
    text = template("slurmd-tmpfiles.conf", spool=_spool(site))
    return File(name="/etc/tmpfiles.d/hpcdeploy-slurmd.conf", content=text.encode())


def _clearing_pmix(site: Site) -> str:
    """A node that died under a job still has its steps' files. The job's later runs number their
    steps alike, and PMIx would fail to start them there.
    """
    spool = shlex.quote(_spool(site))
    temporary = shlex.quote(conf.setting(site.cluster, "TmpFS") or "/tmp")
    starts = (
        f"{spool}/stepd.slurm.pmix.",
        f"{spool}/pmix.",
        f'{temporary}/spmix_appdir_"$SLURM_JOB_UID"_',
    )
    patterns = " ".join(f'{start}"$SLURM_JOB_ID".*' for start in starts)
    return f"/bin/rm -rf --one-file-system {patterns} || true"


def _inherited(site: Site) -> dict[str, list[str]]:
    """The values that a job may have brought from the submitting host without its owner having
    chosen them.
    """
    tables = [
        cluster_variables(site.cluster),
        *(group.spec.variables for group in site.cluster.groups.values()),
    ]
    return {
        name: sorted({table[name] for table in tables if name in table})
        for table in tables
        for name in table
    }
