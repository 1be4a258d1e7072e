"""Modules of the running kernel."""

from collections.abc import Sequence

from hpcdeploy.agent.changes.steps import PATIENTLY
from hpcdeploy.catalog import System
from hpcdeploy.components.component import template
from hpcdeploy.state.resources import Command


def loaded(name: str, system: System, names: Sequence[str], unless: str) -> Command:
    """`unless` is from `excused`."""
    modules = " ".join(names)
    lacking = template("kernel-modules.sh", modules=modules, system=system)
    values = {"lacking": lacking, "installer": system.installer, "patiently": PATIENTLY}
    return Command(
        name=name,
        guard=(
            f"{unless}for m in {modules}; "
            f'do [ -d /sys/module/$m ] || {{ echo "load $m"; exit 1; }}; '
            "done"
        ),
        script=template("load-modules.sh", modules=modules, **values),
        requests=lacking,
        remedy="Install the modules of the running kernel.",
    )
