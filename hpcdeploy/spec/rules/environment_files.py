"""Rules for the environment.yml that an environment starts from."""

from hpcdeploy.spec import cuda
from hpcdeploy.spec.cluster import Cluster, groups_of
from hpcdeploy.spec.rules.rule import Finding, Findings, rule, selects


@rule()
def environment_files_can_be_locked(cluster: Cluster) -> Findings:
    for name, env in cluster.spec.environments.items():
        if not env.file:
            continue
        # Here, because it imports the solver.
        from hpcdeploy.spec import environment_file

        if not (file := environment_file.of(cluster, name)):
            continue
        yield from file.problems
        if not file.cuda:
            continue
        implied, place = file.cuda.version, file.cuda.place
        groups = groups_of(cluster.environment_hosts(name)) if selects(cluster, env.nodes) else []
        if env.cuda and not _agree(env.cuda, implied, file.cuda.from_pip):
            message = f"{place} asks for {'the CPU' if implied == 'none' else f'CUDA {implied}'}."
            yield Finding(
                ("environments", name, "cuda"),
                "conflict",
                message,
                "Remove `cuda`, or change that line.",
            )
        elif implied == "none" and not env.cuda and any(group.spec.gpus for group in groups):
            message = f"This asks for the CPU, and the hosts of environments.{name} have GPUs."
            yield place.problem(
                "cuda", message, "Remove it, or confirm it with `cuda: none`.", "warning"
            )
        elif implied != "none" and (reason := cuda.obstacle(cluster, groups, implied)):
            yield place.problem("cuda", *reason)


def _agree(pinned: str, implied: str, from_pip: bool) -> bool:
    """Wheels bring their own libraries, so with them only the major version has to agree."""
    return all(
        a == b
        for a, b in zip(pinned.split(".")[: 1 if from_pip else 2], implied.split("."), strict=False)
    )
