"""The rules of `lint` for what an environment is made from: its recipe, pip lines and file.

The readers import the solver, so each is imported only where a cluster file needs it.
"""

from hpcdeploy.base.problems import BadInput
from hpcdeploy.base.suggest import suggest
from hpcdeploy.catalog import recipes
from hpcdeploy.spec import cuda
from hpcdeploy.spec.cluster import Cluster, groups_of
from hpcdeploy.spec.rules.rule import Finding, Findings, rule, selects


@rule(
    "environments.*.recipe", "environments.*.packages", "environments.*.pip", "environments.*.file"
)
def environments_have_contents(cluster: Cluster) -> Findings:
    for name, env in cluster.spec.environments.items():
        if not (env.recipe or env.packages or env.pip or env.file):
            yield Finding(
                ("environments", name), "missing", "It is empty.", "Give a `recipe` or `packages`."
            )
        if env.recipe and env.recipe not in recipes.recipe_names():
            yield from _own_recipe(cluster, name, env.recipe)
        if env.pip:
            yield from _pip_lines(cluster, name)
        if env.file and not cluster.has_file(env.file):
            remedy = "Give its path from the cluster file's folder."
            yield Finding(
                ("environments", name, "file"), "no-file", f"There is no file {env.file}.", remedy
            )


def _own_recipe(cluster: Cluster, name: str, reference: str) -> Findings:
    from hpcdeploy.envs.readers import recipe

    path, exists = ("environments", name, "recipe"), cluster.has_file(f"{reference}/recipe.yaml")
    if not recipe.is_folder(reference):
        remedy = (
            f"Write your own as ./{reference}."
            if exists
            else suggest(reference, recipes.recipe_names())
        )
        yield Finding(path, "unknown-reference", f"No recipe is named {reference!r}.", remedy)
    elif not exists:
        remedy = "Give the recipe's folder, from the cluster file's."
        yield Finding(
            path, "no-file", f"There is no file {reference.rstrip('/')}/recipe.yaml.", remedy
        )
    else:
        try:
            recipe.of(cluster, name)
        except BadInput as refused:
            yield from refused.problems


def _pip_lines(cluster: Cluster, name: str) -> Findings:
    from hpcdeploy.envs.readers.requirements import Pip

    pip = Pip()
    for index, line in enumerate(cluster.spec.environments[name].pip):
        pip.add(line, cluster.document.place(("environments", name, "pip", index)))
    yield from pip.problems


def _file_tells_cuda(cluster: Cluster, name: str) -> bool:
    from hpcdeploy.envs.readers import environment_file

    file = environment_file.of(cluster, name)
    return bool(file and file.cuda)


@rule("nodes.*.hosts", "environments.*.cuda")
def cuda_is_given_without_nodes(cluster: Cluster) -> Findings:
    for name, env in cluster.spec.environments.items():
        if (
            not cluster.hosts
            and not env.cuda
            and not (env.file and _file_tells_cuda(cluster, name))
        ):
            message = "The file has no nodes to tell whether this is for CUDA or the CPU."
            yield Finding(
                ("environments", name), "missing", message, 'Add `cuda: "12.9"` or `cuda: none`.'
            )


@rule("environments.*.file")
def extras_and_groups_are_a_projects(cluster: Cluster) -> Findings:
    for name, env in cluster.spec.environments.items():
        if (env.extras or env.groups) and not (env.file or "").lower().endswith(".toml"):
            key = "extras" if env.extras else "groups"
            message = f"Only a pyproject.toml has {key}."
            remedy = "Name one as `file`, or remove this key."
            yield Finding(("environments", name, key), "conflict", message, remedy)


@rule()
def environment_files_can_be_locked(cluster: Cluster) -> Findings:
    for name, env in cluster.spec.environments.items():
        if not env.file:
            continue
        from hpcdeploy.envs.readers import environment_file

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
