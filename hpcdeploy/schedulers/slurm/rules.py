"""What `lint` finds in a file that names Slurm."""

import re
import stat

from hpcdeploy.base.hostlist import fold
from hpcdeploy.schedulers.slurm.controllers import shared_by_controllers, shared_state
from hpcdeploy.schedulers.slurm.user_files import is_read_by_users
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.document import KeyPath
from hpcdeploy.spec.rules.rule import MANAGE, SELECTORS, Finding, Findings, rule, selects
from hpcdeploy.spec.rules.scheduler import configured, native_settings

_OWNED_KEYS = {
    "clustername": "Set `name`.",
    "slurmctldhost": "Give a group the role `controller`.",
    "nodename": "Declare hosts under `nodes`.",
    "nodes": "Use the partition's `nodes`.",
    "partitionname": "Declare it under `scheduler.partitions`.",
    "slurmuser": "Remove it; the user is always `slurm`.",
}
_FOLDER_KEYS = ("statesavelocation", "slurmdspooldir")
# A 16-bit number, whose last two values Slurm reserves.
_LONGEST_INTERVAL = 65533


@rule()
def names_are_not_slurms_own(cluster: Cluster) -> Findings:
    names: list[tuple[KeyPath, str]] = [
        (("scheduler", "partitions", name), name) for name in cluster.partitions
    ]
    names += [(("nodes", host.group.name, "hosts"), name) for name, host in cluster.hosts.items()]
    for path, name in names:
        if name.lower() == "default":
            yield Finding(
                path,
                "name-clash",
                f"Slurm reads {name!r} as defaults for later lines.",
                "Rename it.",
            )


def setting_fault(key: str, value: str) -> tuple[str, str, str] | None:
    """Why Slurm's `settings` cannot hold this, as code, message and remedy."""
    if key.lower() in _OWNED_KEYS:
        return "owned-setting", f"hpcdeploy writes {key} itself.", _OWNED_KEYS[key.lower()]
    if '"' in value or "\\" in value:
        return "invalid", "Slurm cannot read a quote or a backslash here.", "Remove it."
    if key.lower() == "slurmctldport" and not re.fullmatch(r"[0-9]+(-[0-9]+)?", value):
        return "invalid", f"{value!r} is not a port.", "Give a number or a range, as 6817."
    return None


@rule("scheduler.kind", *MANAGE)
def settings_can_be_written(cluster: Cluster) -> Findings:
    managed = configured(cluster)
    for place, settings in native_settings(cluster):
        seen: dict[str, str] = {}
        for key, value in settings.items():
            path = (*place, key)
            if fault := setting_fault(key, value):
                yield Finding(path, *fault)
            elif (
                key.lower() in _FOLDER_KEYS
                and managed
                and not re.fullmatch(r"(/[\w.+@-]+){2,}", value)
            ):
                message = f"hpcdeploy creates this folder, and cannot use {value!r}."
                yield Finding(
                    path,
                    "invalid",
                    message,
                    "Give a plain, full path of its own, as /var/spool/slurm.",
                )
            elif (
                key.lower() == "slurmctldparameters"
                and managed
                and "enable_configless" not in value.lower()
            ):
                message = (
                    "Compute hosts fetch their configuration from the controller, "
                    "which this turns off."
                )
                yield Finding(
                    path, "conflict", message, "Add `enable_configless` to it.", "warning"
                )
            elif (other := seen.setdefault(key.lower(), key)) != key:
                yield Finding(
                    path,
                    "duplicate-key",
                    f"Slurm reads this as {other}, which is set too.",
                    "Keep one.",
                )


@rule("scheduler.kind", "scheduler.settings", "storage", "software.prefix", *SELECTORS, *MANAGE)
def controllers_share_their_state(cluster: Cluster) -> Findings:
    controllers = cluster.with_role("controller")
    if not configured(cluster) or len(controllers) < 2:
        return
    assert cluster.spec.scheduler
    given = next(
        (key for key in cluster.spec.scheduler.settings if key.lower() == "statesavelocation"), None
    )
    if not all(selects(cluster, store.nodes) for store in cluster.spec.storage.values()):
        return
    folder = cluster.spec.scheduler.settings[given] if given else shared_state(cluster)
    if not folder or not shared_by_controllers(cluster, folder):
        path = (
            ("scheduler", "settings", given)
            if given
            else ("nodes", controllers[1].group.name, "roles")
        )
        message = (
            f"{fold(host.name for host in controllers)} need one folder for Slurm's state, "
            "on shared storage."
        )
        remedy = (
            "Declare `storage` that they all mount, "
            "and name a folder there in `settings.StateSaveLocation`."
        )
        yield Finding(path, "missing", message, remedy)


@rule("scheduler.kind", "scheduler.partitions", *SELECTORS)
def preemption_has_a_higher_partition(cluster: Cluster) -> Findings:
    partitions = cluster.partitions
    if not all(selects(cluster, p.nodes) for p in partitions.values()):
        return
    for name, own in partitions.items():
        higher = (
            cluster.partition_hosts(n)
            for n, other in partitions.items()
            if other.priority > own.priority
        )
        if own.preempt and all(
            set(hosts).isdisjoint(cluster.partition_hosts(name)) for hosts in higher
        ):
            message = (
                "No partition on these hosts has a higher `priority`, "
                "so nothing would be preempted."
            )
            yield Finding(
                ("scheduler", "partitions", name, "preempt"),
                "conflict",
                message,
                "Give one a `priority`.",
            )


@rule()
def the_health_check_can_be_timed(cluster: Cluster) -> Findings:
    assert cluster.spec.scheduler
    if cluster.health_interval > _LONGEST_INTERVAL:
        message = f"Slurm cannot wait more than {_LONGEST_INTERVAL} seconds between health checks."
        yield Finding(("scheduler", "health_check"), "invalid", message, "Give 18h or less, as 5m.")


@rule()
def own_packages_have_a_version(cluster: Cluster) -> Findings:
    scheduler = cluster.spec.scheduler
    if scheduler and scheduler.packages and not scheduler.version:
        message = "Slurm's settings depend on the release that these packages hold."
        yield Finding(("scheduler", "packages"), "missing", message, "Set `scheduler.version`.")


@rule()
def shipped_files_exist(cluster: Cluster) -> Findings:
    if not (scheduler := cluster.spec.scheduler):
        return
    for name, path in scheduler.files.items():
        if name == "slurm.conf":
            message = "hpcdeploy writes slurm.conf itself."
            yield Finding(
                ("scheduler", "files", name), "owned-setting", message, "Use `scheduler.settings`."
            )
        elif not cluster.has_file(path):
            remedy = "Give its path from the cluster file's folder."
            yield Finding(
                ("scheduler", "files", name), "no-file", f"There is no file {path}.", remedy
            )
        elif is_read_by_users(scheduler, name) and not (
            cluster.local_path(path).stat().st_mode & stat.S_IROTH
        ):
            message = f"{path} is private here, but Slurm needs every user to read its copy."
            remedy = "Take any secret out of it, and run `chmod o+r` on it."
            yield Finding(("scheduler", "files", name), "conflict", message, remedy, "warning")


@rule(*MANAGE)
def scratch_keeps_its_hooks(cluster: Cluster) -> Findings:
    assert cluster.spec.scheduler
    scratch = next(filter(None, (g.managed_scratch for g in cluster.groups.values())), None)
    for key in cluster.spec.scheduler.settings:
        if scratch and key.lower() == "taskprolog":
            message = f"It takes the place of the one that gives jobs their folder in {scratch}."
            remedy = "Call hpcdeploy's from yours: /etc/slurm/task-variables."
            yield Finding(("scheduler", "settings", key), "conflict", message, remedy, "warning")
