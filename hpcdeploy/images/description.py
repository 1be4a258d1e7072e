"""What `apptainer build` makes of a definition's sections: labels, help and scripts."""

import json
import shutil
from pathlib import Path

from hpcdeploy.envs import local
from hpcdeploy.images import sbom, sif
from hpcdeploy.images.image import SBOM, SCRIPTS, Image

META = ".singularity.d"
_SCRIPTS = {name: f"#!/bin/sh\n{SCRIPTS[name]}\n" for name in ("runscript", "test")}
# After the base's own 90-environment.sh.
_ENVIRONMENT = {"env/91-hpcdeploy.sh": f"#!/bin/sh\n{SCRIPTS['environment']}\n"}


def remove_the_bases(root: Path) -> None:
    """Unpacking notes the day and the base's path in some of them."""
    shutil.rmtree(root / META / "bootstrap_history", ignore_errors=True)
    for name in ("Singularity", "labels.json", "runscript.help", *_SCRIPTS, *_ENVIRONMENT):
        (root / META / name).unlink(missing_ok=True)


def write(root: Path, image: Image, inventory: sbom.Inventory) -> list[sif.SifObject]:
    """Gives the copies that a SIF holds."""
    bill = sbom.completed(image.files[SBOM], inventory)
    local.stage(root / "opt", {SBOM: bill}, {})
    texts = {
        "Singularity": image.portable_definition,
        "labels.json": json.dumps(image.labels, indent=1),
        "runscript.help": image.help,
    }
    local.stage(root / META, texts | _SCRIPTS | _ENVIRONMENT, {})
    for name in _SCRIPTS | _ENVIRONMENT:
        (root / META / name).chmod(0o755)
    # What `apptainer inspect` reads, without mounting anything.
    attributes = {"labels": image.labels, "helpfile": image.help, **_SCRIPTS}
    attributes["environment"] = {f"/{META}/{name}": text for name, text in _ENVIRONMENT.items()}
    metadata = json.dumps({"data": {"attributes": attributes}, "type": "container"})
    return [
        sif.SifObject(sif.DEFINITION, "", image.portable_definition.encode()),
        sif.SifObject(sif.JSON, "inspect-metadata.json", metadata.encode()),
        sif.SifObject(sif.SBOM, Path(SBOM).name, bill.encode(), sif.CYCLONEDX_JSON),
    ]
