"""Where the recipes that ship with hpcdeploy lie."""

import os
from importlib import import_module
from pathlib import Path


def folder() -> Path:
    # A package of its own, because the folder lies outside hpcdeploy/ in a checkout and inside it
    # in a wheel.
    return Path(import_module("hpcdeploy.recipes").__path__[0])


def recipe_names() -> list[str]:
    return sorted(
        name for name in os.listdir(folder()) if (folder() / name / "recipe.yaml").exists()
    )
