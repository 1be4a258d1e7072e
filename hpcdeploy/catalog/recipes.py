"""The environment recipes that ship with hpcdeploy."""

import os
from functools import cache
from pathlib import Path
from typing import NamedTuple

import yaml


class Recipe(NamedTuple):
    description: str
    packages: list[str]
    cpu: list[str]
    cuda: list[str]
    smoke: Path


def _recipes_folder() -> Path:
    # A package of its own, because the folder lies outside hpcdeploy/ in a checkout and inside it in a wheel.
    return Path(__import__("hpcdeploy.recipes", fromlist=["__path__"]).__path__[0])


def recipe_names() -> list[str]:
    folder = _recipes_folder()
    return sorted(name for name in os.listdir(folder) if (folder / name / "recipe.yaml").exists())


@cache
def recipe(name: str) -> Recipe:
    folder = _recipes_folder() / name
    return Recipe(**yaml.load((folder / "recipe.yaml").read_bytes(), yaml.CSafeLoader), smoke=folder / "smoke.py")
