"""What `containers: pyxis` needs of the rest of the file."""

from hpcdeploy.schedulers.slurm import conf
from hpcdeploy.schedulers.slurm.hardware import compute_groups
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.rules.rule import MANAGE, Finding, Findings, rule
from hpcdeploy.spec.rules.scheduler import configured


@rule("scheduler.containers", "nodes.*.scratch", *MANAGE)
def containers_have_scratch(cluster: Cluster) -> Findings:
    if not configured(cluster) or not conf.has_pyxis(cluster):
        return
    for group in compute_groups(cluster):
        if "scheduler" in group.manage and not group.managed_scratch:
            message = "Pyxis unpacks each job's containers on scratch, and this group has none."
            remedy = "Give it `scratch`, and leave `storage` in its `manage`."
            yield Finding(("nodes", group.name), "conflict", message, remedy)


@rule("scheduler.containers", "scheduler.files", "scheduler.settings")
def slurm_loads_pyxis(cluster: Cluster) -> Findings:
    scheduler = cluster.spec.scheduler
    if not scheduler or not conf.has_pyxis(cluster):
        return
    if conf.site_settings(cluster).get("plugstackconfig"):
        message = "With PlugStackConfig, Slurm would not load Pyxis."
        remedy = "Remove it, and ship your list as `plugstack.conf` under `scheduler.files`."
        yield Finding(("scheduler", "settings"), "conflict", message, remedy)
    own = cluster.local_path(scheduler.files.get("plugstack.conf") or ".")
    if own.is_file():
        lines = [line.partition(b"#")[0].split() for line in own.read_bytes().splitlines()]
        is_named = any(b"spank_pyxis" in word for words in lines for word in words)
        if is_named or conf.LOAD_PLUGINS.encode().split() not in lines:
            message = "Your plugstack.conf must leave the line of Pyxis to hpcdeploy."
            remedy = f"Put `{conf.LOAD_PLUGINS}` in it, in place of any line of Pyxis."
            yield Finding(("scheduler", "files"), "conflict", message, remedy)
