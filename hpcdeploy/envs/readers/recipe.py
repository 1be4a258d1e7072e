"""Reads a recipe: a folder with recipe.yaml and smoke.py, which ships with hpcdeploy or is the
site's own.
"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, ValidationError

from hpcdeploy.base.problems import BadInput, Problem
from hpcdeploy.base.suggest import sentences, suggest
from hpcdeploy.catalog import recipes
from hpcdeploy.envs.readers.requirements import Pip
from hpcdeploy.spec import values as v
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.document import Document
from hpcdeploy.spec.models.base import Model
from hpcdeploy.spec.text import read_text


class RecipeWheels(Model):
    # conda packages of the recipe, by name. The first is the framework.
    replace: Annotated[v.Many[v.Text], Field(min_length=1)]
    # Lines for pip, the framework's first. `{cuda}` stands for CUDA's major version.
    cpu: v.Many[v.Text] = ()
    cuda: v.Many[v.Text] = ()


class RecipeFile(Model):
    version: Annotated[int, v.whole(1, 1)]
    description: v.Text
    packages: v.Many[v.Text] = ()
    cpu: v.Many[v.Text] = ()
    cuda: v.Many[v.Text] = ()
    pip: v.Many[v.Text] = ()
    wheels: RecipeWheels | None = None
    # Used unless the environment's own packages name an MPI.
    mpi: Literal["openmpi", "mpich"] | None = None
    needs_cuda: bool = False


@dataclass(frozen=True)
class Recipe:
    spec: RecipeFile
    document: Document
    smoke: str
    examples: tuple[Path, ...]


def is_folder(reference: str) -> bool:
    """Whether a `recipe` is the path of a site's own, and not the name of one that ships."""
    return "/" in reference


def of(cluster: Cluster, name: str) -> Recipe | None:
    if not (reference := cluster.spec.environments[name].recipe):
        return None
    if is_folder(reference):
        return read(cluster.document.path.parent / os.path.expanduser(reference))
    return read(recipes.folder() / reference)


def read(folder: Path) -> Recipe:
    document = Document(folder / "recipe.yaml")
    try:
        spec = RecipeFile.model_validate(document.data)
    except ValidationError as invalid:
        raise BadInput(*document.problems, *_explain(document, invalid)) from None
    pip = Pip()
    for key in ("cpu", "cuda") if spec.wheels else ():
        for index, line in enumerate(getattr(spec.wheels, key)):
            pip.add(line.replace("{cuda}", "12"), document.place(("wheels", key, index)))
    unnamed = [line for line in pip.requirements if not line.name]
    pip.problems += [
        line.place.problem("invalid", "The line names no package.", "Write it as `name @ URL`.")
        for line in unnamed
    ]
    if document.problems or pip.problems:
        raise BadInput(*document.problems, *pip.problems)
    smoke = read_text(folder / "smoke.py", "A recipe needs a smoke.py that computes something.")
    return Recipe(spec, document, smoke, tuple(sorted(folder.glob("examples/*.py"))))


def _explain(document: Document, invalid: ValidationError) -> list[Problem]:
    version = str(document.data.get("version")) if isinstance(document.data, dict) else ""
    if version.isdecimal() and version.lstrip("0") not in ("", "1"):
        message = f"The recipe has format {version}, and this hpcdeploy reads format 1."
        return [document.problem(("version",), "newer-format", message, "Upgrade hpcdeploy.")]
    problems = []
    for error in invalid.errors():
        key = next((part for part in reversed(error["loc"]) if isinstance(part, str)), "")
        code = "invalid"
        if error["type"] == "extra_forbidden":
            code, message, remedy = (
                "unknown-key",
                f"Unknown key {key!r}.",
                suggest(key, (RecipeWheels if error["loc"][1:] else RecipeFile).model_fields),
            )
        elif error["type"] == "missing":
            code, message, remedy = "missing", f"The key {key!r} is required.", "Add it."
        elif error["type"] == "value_error":
            message, remedy = sentences(error["ctx"]["error"])
        elif key:
            message, remedy = f"{error['msg']}.", "Correct the value."
        else:
            message, remedy = (
                "This is not a recipe.",
                "Start it with `version: 1` and `description:`.",
            )
        problems.append(document.problem(error["loc"], code, message, remedy))
    return problems
