"""Rules for environments and images."""

import re
from collections.abc import Callable

from hpcdeploy import catalog
from hpcdeploy.base import image_uri
from hpcdeploy.base.problems import BadInput
from hpcdeploy.base.suggest import sentences, suggest
from hpcdeploy.spec import cuda, values
from hpcdeploy.spec.cluster import Cluster, groups_of
from hpcdeploy.spec.document import KeyPath
from hpcdeploy.spec.rules.rule import SELECTORS, Finding, Findings, rule, selects
from hpcdeploy.spec.text import read_text


@rule("connection")
def the_prefix_is_a_path_on_hosts(cluster: Cluster) -> Findings:
    path = ("software", "prefix")
    if cluster.spec.connection != "local" and not cluster.spec.software.prefix.startswith("/"):
        yield Finding(path, "invalid", "The prefix is not a full path.", "Start it with /.")
    elif cluster.prefix in ("/", "/usr", "/etc", "/var", "/home", "/root", "/tmp"):
        yield Finding(
            path, "invalid", f"{cluster.prefix} belongs to the system.", "Give a folder of its own."
        )
    else:
        try:
            values.plain_path(cluster.prefix)
        except ValueError as error:
            yield Finding(path, "invalid", *sentences(error))


@rule()
def channels_hold_no_credentials(cluster: Cluster) -> Findings:
    if any(
        re.search(r"://[^/]*@|/t/[^/]+/", channel) for channel in cluster.spec.software.channels
    ):
        message = "A channel holds a password or a token, which would be copied into the locks."
        remedy = "Remove it, and give it in ~/.netrc or the file that RATTLER_AUTH_FILE names."
        yield Finding(("software", "channels"), "secret", message, remedy)


@rule("become", "storage", "environments.*.local_copy")
def local_copies_can_be_mounted(cluster: Cluster) -> Findings:
    for name, env in cluster.spec.environments.items():
        if not (folder := env.local_copy):
            continue
        path = ("environments", name, "local_copy")
        shared = [store.path for store in cluster.spec.storage.values()]
        if not cluster.spec.become:
            yield Finding(path, "conflict", "Mounting the copy needs root.", "Remove this key.")
        elif any(f"{folder}/".startswith(f"{own}/") for own in shared):
            remedy = "Give a folder on each host's own disk."
            yield Finding(path, "conflict", f"{folder} is on shared storage.", remedy)
        elif not any(f"{cluster.prefix}/".startswith(f"{own}/") for own in shared):
            message = "The prefix is not on declared storage, so no copy is made."
            remedy = "Declare the storage that holds it, or remove this key."
            yield Finding(path, "conflict", message, remedy, "warning")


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
            reasons = [
                cuda.obstacle(cluster, groups, str(family)) for family in catalog.cuda_families()
            ]
            message = " ".join(
                ["No CUDA version suits its hosts.", *(reason[0] for reason in reasons if reason)]
            )
            yield Finding(
                ("environments", name), "cuda", message, "Raise the driver, or narrow its `nodes`."
            )


@rule("environments")
def images_hold_known_environments(cluster: Cluster) -> Findings:
    images = cluster.spec.images
    for name, image in images.build.items() if images else ():
        if image.environment not in cluster.spec.environments:
            message = f"No environment is named {image.environment!r}."
            remedy = suggest(
                image.environment, cluster.spec.environments, "Declare it under `environments`."
            )
            yield Finding(
                ("images", "build", name, "environment"), "unknown-reference", message, remedy
            )
        if images and name in images.pull:
            yield Finding(
                ("images", "pull", name),
                "name-clash",
                "An image of this name is built too.",
                "Rename one.",
            )


@rule("os", "images.build.*.base")
def images_have_addresses(cluster: Cluster) -> Findings:
    if not (images := cluster.spec.images):
        return
    if images.registry:
        yield from _uri(("images", "registry"), images.registry, image_uri.registry)
    for name, uri in images.pull.items():
        yield from _uri(("images", "pull", name), uri, image_uri.image)
    for name, image in images.build.items():
        path = ("images", "build", name)
        if image.base and "://" in image.base:
            yield from _uri((*path, "base"), image.base, image_uri.image)
        elif (
            not image.base
            and not cluster.spec.os
            and image.environment in cluster.spec.environments
        ):
            yield Finding(
                path,
                "missing",
                "It has no base, and there is no `os` to take one from.",
                "Set either.",
            )
        if images.registry and not re.fullmatch(image_uri.PART, name):
            yield Finding(
                path,
                "invalid",
                "A registry cannot hold this name.",
                "Use lower case, as torch-cpu.",
            )


def _uri(path: KeyPath, text: str, parse: Callable[[str], object]) -> Findings:
    try:
        parse(text)
    except ValueError as error:
        yield Finding(path, "invalid", *sentences(error))


@rule(*SELECTORS, "environments")
def images_fit_beside_environments(cluster: Cluster) -> Findings:
    if not (images := cluster.spec.images):
        return
    for name in cluster.spec.environments.keys() & {"apptainer", "image"}:
        yield Finding(
            ("environments", name),
            "name-clash",
            "The modules of images use this name.",
            "Rename it.",
        )
    for name, image in images.build.items():
        if (env := cluster.spec.environments.get(image.environment)) and selects(
            cluster, env.nodes
        ):
            arches = {
                group.arch for group in groups_of(cluster.environment_hosts(image.environment))
            }
            if len(arches) > 1:
                message = (
                    "An image is for one architecture, and the hosts of its environment have two."
                )
                yield Finding(
                    ("images", "build", name),
                    "conflict",
                    message,
                    "Narrow the environment's `nodes`.",
                )


@rule("images.registry")
def the_public_key_is_one(cluster: Cluster) -> Findings:
    path, images = ("images", "public_key"), cluster.spec.images
    if not images or not images.public_key:
        return
    if not images.registry:
        yield Finding(
            path,
            "missing",
            "It is for the images of `registry`, and there is none.",
            "Add `registry`.",
        )
    try:
        text = read_text(
            cluster.local_path(images.public_key), "Give its path from the cluster file's folder."
        )
    except BadInput as refused:
        yield from (
            Finding(path, "no-file", f"{images.public_key}: {p.message}", p.remedy)
            for p in refused.problems
        )
        return
    if "PRIVATE KEY" in text or "-----BEGIN PUBLIC KEY-----" not in text:
        message = (
            f"{images.public_key} is not a public key alone, "
            "and every user will be able to read it."
        )
        yield Finding(
            path, "invalid", message, "Make one with `openssl pkey -in PRIVATE.pem -pubout`."
        )
