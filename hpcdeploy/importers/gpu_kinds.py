"""What Slurm and inventories call a GPU may be a MIG instance, or another maker's GPU."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from hpcdeploy import catalog
from hpcdeploy.base.hostlist import brief
from hpcdeploy.importers.site import Gpus, Site
from hpcdeploy.spec.rules.gpus import mig_misfit
from hpcdeploy.spec.values import UNKNOWN_GPU

PROFILE = r"[1-7]g\.[0-9]{1,3}gb"
_SLICES = 7
_MOST_GPUS = 8
_FOREIGN_TYPE = re.compile(
    r"(?<![a-z])(mi[0-9]{2,3}|amd|instinct|radeon|intel|gaudi|pvc(?![a-z]))", re.IGNORECASE
)
_FOREIGN_DETECTORS = ("rsmi", "oneapi", "nrt")


def is_foreign(kind: str, file: str = "", detector: str = "") -> bool:
    """By its type, its device file or gres.conf's AutoDetect."""
    if file.startswith("/dev/nvidia"):
        return False
    return (
        file.startswith(("/dev/dri/", "/dev/kfd"))
        or detector.lower() in _FOREIGN_DETECTORS
        or bool(_FOREIGN_TYPE.search(kind))
    )


def say_foreign(site: Site, hosts: Sequence[str]) -> None:
    if hosts:
        message = (
            f"The GPUs of {brief(hosts)} are not NVIDIA's, so they are not under `gpus`. "
            "hpcdeploy installs no driver for them, and does not check them."
        )
        site.warn(None, "other-gpus", message, "Test them with a check of your own in `extras`.")


def fits(model: str, profiles: Iterable[str]) -> bool:
    """Whether one GPU can hold these instances."""
    own = tuple(profiles)
    if gpu := catalog.gpu(model):
        return not mig_misfit(gpu, own)
    return sum(int(profile[0]) for profile in own) <= _SLICES


def split_gpus(counts: Mapping[str, int]) -> tuple[Gpus, ...]:
    """The fewest GPUs that hold the instances among these types, split alike if that can be."""
    instances = Counter[str]()
    models = set()
    for kind, number in counts.items():
        if found := re.search(PROFILE, kind):
            instances[found[0]] += number
            models.add(catalog.gpu(kind[: found.start()]))
    if not instances:
        return ()
    gpu = models.pop() if len(models) == 1 else None
    is_right = gpu and all(fits(gpu.name, [profile]) for profile in instances)
    model = gpu.name if gpu and is_right else UNKNOWN_GPU
    for count in range(1, _MOST_GPUS + 1):
        layout = tuple(p for p, number in instances.items() for _ in range(number // count))
        if not any(number % count for number in instances.values()) and fits(model, layout):
            return (Gpus(model, count, mig=layout),)
    layouts: list[list[str]] = []
    for profile in sorted(instances.elements(), reverse=True):
        if room := next((own for own in layouts if fits(model, [*own, profile])), None):
            room.append(profile)
        else:
            layouts.append([profile])
    runs = itertools.groupby(map(tuple, layouts))
    return tuple(Gpus(model, len(list(run)), mig=layout) for layout, run in runs)
