"""Rules for what Slurm is told of GPUs and racks."""

from hpcdeploy import catalog
from hpcdeploy.schedulers.slurm import topology
from hpcdeploy.schedulers.slurm.hardware import compute_groups
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.rules.rule import SELECTORS, Finding, Findings, rule


@rule("nvlink_domains", "scheduler", "os", "nodes", *SELECTORS)
def a_job_stays_in_its_rack(cluster: Cluster) -> Findings:
    if not (found := topology.blocks(cluster)):
        return
    # Without `os`, as after an import, Slurm's release is not known yet.
    if isinstance(found, str) and any(group.system for group in cluster.groups.values()):
        message = f"Slurm may split a job that fits one rack. The racks are not blocks: {found}."
        remedy = (
            "Name a later Slurm in `scheduler.version`, or give racks a partition of their own."
        )
        yield Finding(("scheduler",), "racks", message, remedy, "warning")
    largest = max(map(len, topology.racks(cluster).values()))
    if isinstance(found, topology.Blocks) and found.size < largest:
        message = f"The smallest block has {found.size} nodes, so Slurm may split a larger job."
        remedy = "Slurm 25.05 takes blocks of different sizes."
        yield Finding(("scheduler",), "racks", message, remedy, "warning")


@rule("scheduler", "nodes")
def nvml_finds_each_gpu_type(cluster: Cluster) -> Findings:
    """slurmd drops a GPU whose type is not part of the name that NVML gives it."""
    if not cluster.spec.scheduler or not cluster.spec.scheduler.nvml:
        return
    for group in compute_groups(cluster):
        for entry in group.spec.gpus:
            known = catalog.gpu(entry.model)
            name = catalog.table("gpus")[known.name]["names"][0] if known else ""
            detected = f"nvidia_{name}".lower().replace(" ", "_")
            if known and entry.type and entry.type.lower() not in detected:
                message = f"With `scheduler.nvml`, the type must be a part of {detected!r}."
                yield Finding(("nodes", group.name, "gpus"), "conflict", message, "Change `type`.")
        is_mixed = len({catalog.gpu_key(entry.model) for entry in group.spec.gpus}) > 1
        if is_mixed and not all(entry.type or entry.mig for entry in group.spec.gpus):
            message = "With `scheduler.nvml`, each model of a host needs a `type`."
            remedy = "Give a part of its name, as `h100`."
            yield Finding(("nodes", group.name, "gpus"), "missing", message, remedy)
