"""Rules for GPUs and their driver."""

from hpcdeploy import catalog
from hpcdeploy.base.suggest import closest
from hpcdeploy.spec import driver
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.cuda import known_gpus
from hpcdeploy.spec.rules.rule import MANAGE, Finding, Findings, rule
from hpcdeploy.spec.values import UNKNOWN_GPU

SOURCE_REMEDY = "Name NVIDIA's CUDA repositories, or your mirror of them, in `nvidia.repository`."
# An instance's slices of the seven, and its eighths of the memory.
_PROFILES = ((1, 1), (1, 2), (2, 2), (3, 4), (4, 4), (7, 8))


@rule()
def gpu_models_are_known(cluster: Cluster) -> Findings:
    for name, group in cluster.spec.nodes.items():
        for gpus in group.gpus:
            if catalog.gpu(gpus.model):
                continue
            path = ("nodes", name, "gpus")
            if gpus.model == UNKNOWN_GPU:
                message = "The GPU's model is not given, so its CUDA versions are not checked."
                yield Finding(
                    path,
                    "unknown-gpu",
                    message,
                    "Give the name that `nvidia-smi -L` prints.",
                    "warning",
                )
            elif len(fitting := catalog.gpu_names(gpus.model)) > 1:
                message = f"{gpus.model!r} could be several GPUs."
                yield Finding(path, "ambiguous-gpu", message, f"Choose from {', '.join(fitting)}.")
            else:
                match = closest(catalog.gpu_key(gpus.model), catalog.gpu_names())
                remedy = (
                    f"Did you mean {match!r}?" if match else "Use the name that nvidia-smi prints."
                )
                message = (
                    f"The catalogue has no GPU {gpus.model!r}, "
                    "so its CUDA versions are not checked."
                )
                yield Finding(path, "unknown-gpu", message, remedy, "warning")


@rule("arch", "nodes.*.arch", "connection")
def superchips_have_arm_processors(cluster: Cluster) -> Findings:
    if cluster.connection == "lab":
        return
    for name, gpu in dict.fromkeys(known_gpus(cluster.groups.values())):
        if gpu.to_cpu and cluster.groups[name].arch != "aarch64":
            yield Finding(
                ("nodes", name, "gpus"),
                "arch",
                f"A {gpu.name} comes with an Arm processor, and these hosts are taken for x86_64.",
                "Add `arch: aarch64` to the group.",
                "warning",
            )


@rule("nvidia")
def the_driver_runs_the_gpus(cluster: Cluster) -> Findings:
    if not (nvidia := cluster.spec.nvidia):
        return
    branch = catalog.version(nvidia.driver)[0]
    for group, gpu in dict.fromkeys(known_gpus(cluster.groups.values())):
        whose = f"{gpu.name} of nodes.{group}"
        if branch < gpu.first_driver:
            remedy = f"Choose {gpu.first_driver} or later."
            yield Finding(
                ("nvidia", "driver"),
                "driver",
                f"Driver {branch} is older than the {whose}.",
                remedy,
            )
        elif gpu.last_driver and branch > gpu.last_driver:
            remedy = f"Choose {gpu.last_driver}, the last that does."
            yield Finding(
                ("nvidia", "driver"),
                "driver",
                f"Driver {branch} no longer runs the {whose}.",
                remedy,
            )
        if (nvidia.modules == "open" and not driver.takes_open_modules(gpu)) or (
            nvidia.modules == "proprietary" and driver.needs_open_modules(gpu)
        ):
            message = f"The {nvidia.modules} modules do not run the {whose}."
            yield Finding(
                ("nvidia", "modules"),
                "driver",
                message,
                "Remove `modules`, so that each group gets its own.",
            )


@rule("nvidia", "os", "nodes.*.os", "monitoring", *MANAGE)
def the_driver_has_a_source(cluster: Cluster) -> Findings:
    groups = [group for group in cluster.groups.values() if driver.gets_driver(cluster, group)]
    obstacles = (
        driver.obstacle(cluster, g, g.declared_system) for g in groups if g.declared_system
    )
    for message in dict.fromkeys(filter(None, obstacles)):
        yield Finding(
            ("nvidia", "driver"),
            "no-driver",
            message,
            f"Before `apply`: {SOURCE_REMEDY}",
            "warning",
        )
    if (
        cluster.spec.monitoring
        and cluster.spec.monitoring.dcgm_exporter
        and not cluster.spec.nvidia
    ):
        remedy = "Add `nvidia`, with `driver` and `repository`."
        yield Finding(
            ("monitoring", "dcgm_exporter"), "missing", "DCGM comes with the driver.", remedy
        )


@rule("nvidia", "nodes.*.gpus")
def mig_instances_fit(cluster: Cluster) -> Findings:
    for name, group in cluster.groups.items():
        path = ("nodes", name, "gpus")
        for entry in (entry for entry in group.spec.gpus if entry.mig):
            if entry.type:
                message = (
                    "Slurm names MIG instances by their profile, as in `--gres=gpu:3g.40gb:1`."
                )
                yield Finding(path, "conflict", message, "Remove `type`.")
            if (gpu := catalog.gpu(entry.model)) and (finding := mig_misfit(gpu, entry.mig)):
                yield Finding(path, "mig", *finding)
        if group.spec.has_mig and not cluster.spec.nvidia:
            message = "Without `nvidia` the instances are not made, and are taken to be there."
            yield Finding(
                path, "mig", message, "Add `nvidia`, unless you make them yourself.", "warning"
            )


def mig_misfit(gpu: catalog.Gpu, profiles: tuple[str, ...]) -> tuple[str, str] | None:
    if not gpu.mig:
        return f"The {gpu.name} has no MIG.", "Remove `mig`."
    known = {
        f"{slices}g.{size}gb": (slices, eighths)
        for (slices, eighths), size in zip(_PROFILES, _sizes(gpu.mig), strict=True)
    }
    if odd := [profile for profile in profiles if profile not in known]:
        return f"The {gpu.name} has no profile {odd[0]}.", f"Choose from {', '.join(known)}."
    slices, eighths = (sum(known[profile][index] for profile in profiles) for index in (0, 1))
    if slices > 7 or eighths > 8:
        return (
            f"These take {slices} of 7 slices and {eighths} eighths of the memory.",
            "Leave one out.",
        )
    return None


def _sizes(sizes: tuple[int, ...]) -> tuple[int, ...]:
    eighth, quarter, half, whole = sizes
    return eighth, quarter, quarter, half, half, whole
