"""Rules for environments and images."""

import re

from hpcdeploy import catalog
from hpcdeploy.catalog import recipes
from hpcdeploy.problems import BadInput
from hpcdeploy.spec import cuda, values
from hpcdeploy.spec.cluster import Cluster, groups_of
from hpcdeploy.spec.rules.rule import SELECTORS, Finding, Findings, rule, selects, sentences
from hpcdeploy.spec.suggest import suggest


@rule("connection")
def the_prefix_is_a_path_on_hosts(cluster: Cluster) -> Findings:
    path = ("software", "prefix")
    if cluster.spec.connection != "local" and not cluster.spec.software.prefix.startswith("/"):
        yield Finding(path, "invalid", "The prefix is not a full path.", "Start it with /.")
    elif cluster.prefix in ("/", "/usr", "/etc", "/var", "/home", "/root", "/tmp"):
        yield Finding(path, "invalid", f"{cluster.prefix} belongs to the system.", "Give a folder of its own.")
    else:
        try:
            values.plain_path(cluster.prefix)
        except ValueError as error:
            yield Finding(path, "invalid", *sentences(error))


@rule()
def channels_hold_no_credentials(cluster: Cluster) -> Findings:
    if any(re.search(r"://[^/]*@|/t/[^/]+/", channel) for channel in cluster.spec.software.channels):
        message = "A channel holds a password or a token, which would be copied into the locks."
        remedy = "Remove it, and give it in ~/.netrc or the file that RATTLER_AUTH_FILE names."
        yield Finding(("software", "channels"), "secret", message, remedy)


@rule("environments.*.recipe", "environments.*.packages", "environments.*.pip", "environments.*.file")
def environments_have_contents(cluster: Cluster) -> Findings:
    for name, env in cluster.spec.environments.items():
        if not (env.recipe or env.packages or env.pip or env.file):
            yield Finding(("environments", name), "missing", "It is empty.", "Give a `recipe` or `packages`.")
        if env.recipe and env.recipe not in recipes.recipe_names():
            yield from _own_recipe(cluster, name, env.recipe)
        if env.pip:
            yield from _pip_lines(cluster, name)
        if env.file and not cluster.has_file(env.file):
            remedy = "Give its path from the cluster file's folder."
            yield Finding(("environments", name, "file"), "no-file", f"There is no file {env.file}.", remedy)


def _own_recipe(cluster: Cluster, name: str, reference: str) -> Findings:
    from hpcdeploy.spec import recipe

    path, exists = ("environments", name, "recipe"), cluster.has_file(f"{reference}/recipe.yaml")
    if not recipe.is_folder(reference):
        remedy = f"Write your own as ./{reference}." if exists else suggest(reference, recipes.recipe_names())
        yield Finding(path, "unknown-reference", f"No recipe is named {reference!r}.", remedy)
    elif not exists:
        remedy = "Give the recipe's folder, from the cluster file's."
        yield Finding(path, "no-file", f"There is no file {reference.rstrip('/')}/recipe.yaml.", remedy)
    else:
        try:
            recipe.of(cluster, name)
        except BadInput as refused:
            yield from refused.problems


def _pip_lines(cluster: Cluster, name: str) -> Findings:
    from hpcdeploy.spec.requirements import Pip

    pip = Pip()
    for index, line in enumerate(cluster.spec.environments[name].pip):
        pip.add(line, cluster.document.place(("environments", name, "pip", index)))
    yield from pip.problems


def _file_tells_cuda(cluster: Cluster, name: str) -> bool:
    # Here, because it imports the solver.
    from hpcdeploy.spec import environment_file

    file = environment_file.of(cluster, name)
    return bool(file and file.cuda)


@rule("nodes.*.hosts", "environments.*.cuda")
def cuda_is_given_without_nodes(cluster: Cluster) -> Findings:
    for name, env in cluster.spec.environments.items():
        if not cluster.hosts and not env.cuda and not (env.file and _file_tells_cuda(cluster, name)):
            message = "The file has no nodes to tell whether this is for CUDA or the CPU."
            yield Finding(("environments", name), "missing", message, 'Add `cuda: "12.9"` or `cuda: none`.')


@rule(*SELECTORS, "environments.*.nodes", "environments.*.cuda")
def hosts_can_run_the_cuda(cluster: Cluster) -> Findings:
    for name, env in cluster.spec.environments.items():
        if env.cuda == "none" or not selects(cluster, env.nodes):
            continue
        groups = groups_of(cluster.environment_hosts(name))
        if env.cuda:
            if reason := cuda.obstacle(cluster, groups, env.cuda):
                yield Finding(("environments", name, "cuda"), "cuda", *reason)
        elif any(group.spec.gpus for group in groups) and not cuda.usable_families(cluster, groups):
            reasons = [cuda.obstacle(cluster, groups, str(family)) for family in catalog.cuda_families()]
            message = " ".join(["No CUDA version suits its hosts.", *(reason[0] for reason in reasons if reason)])
            yield Finding(("environments", name), "cuda", message, "Raise the driver, or narrow its `nodes`.")


@rule("environments")
def images_hold_known_environments(cluster: Cluster) -> Findings:
    images = cluster.spec.images
    for name, image in images.build.items() if images else ():
        if image.environment not in cluster.spec.environments:
            message = f"No environment is named {image.environment!r}."
            remedy = suggest(image.environment, cluster.spec.environments, "Declare it under `environments`.")
            yield Finding(("images", "build", name, "environment"), "unknown-reference", message, remedy)
        if images and name in images.pull:
            yield Finding(("images", "pull", name), "name-clash", "An image of this name is built too.", "Rename one.")
