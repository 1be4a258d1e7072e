"""A host's GPUs are like each other, and as they were when it last passed. So are its rails."""

from __future__ import annotations

import json
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from hpcdeploy.agent.health import compare, gpu_fields, ports, smi
from hpcdeploy.agent.health.compare import Fields, Meanings
from hpcdeploy.agent.health.node_check import Subject, node_check
from hpcdeploy.agent.health.result import Result, not_judged, passed, warned
from hpcdeploy.agent.health.smi import NO_GPU, GpuState, named
from hpcdeploy.agent.health.traits import Harm

# The parts of each kind, by their names.
Families = Mapping[str, Mapping[str, Fields]]
REMEDY = "Set it as the others are, or have it looked at."
_IF_MEANT = "If that is meant, run `node resume --force`; without healing, `validate --accept`."
_HOT_CELSIUS = 65
_HOTTER_CELSIUS = 25
_MANY_CORRECTIONS = 1000


def gpu_families(node: Subject) -> Families:
    assert node.expected.gpus
    families: dict[str, dict[str, Fields]] = {}
    for gpu in smi.visible_gpus(node):
        is_split = node.expected.gpus.has_mig and gpu.mig is not None
        family = families.setdefault(f"{gpu.name}{' with MIG' if is_split else ''}", {})
        family[f"GPU {gpu.index}"] = gpu_fields.compared_fields(gpu)
    return families


def rail_families(node: Subject) -> Families:
    families: dict[str, dict[str, Fields]] = {}
    for fabric in node.expected.fabrics:
        for port in ports.rails(fabric, node.expected.gpu_count, node.read(ports.ports_of)):
            if port.fields:
                family = families.setdefault(f"{port.model} on {fabric.name}", {})
                family[port.adapter] = dict(port.fields)
    return families


def _odd_ones(
    node: Subject, check: str, what: str, families: Families, meanings: Meanings
) -> list[Result]:
    """A difference that was there when an admin accepted the host is only a warning."""
    had = json.loads(node.had.get(check) or '{"odd": [], "usual": {}}')
    odd = [one for parts in families.values() for one in compare.differences(parts, meanings)]
    marks = [f"{one.part} {one.title} {one.value}" for one in odd]
    usual = {
        kind: {field: value for field, value in compare.agreed(parts).items() if meanings(field)}
        for kind, parts in families.items()
    }
    changed = [
        one
        for kind, now in usual.items()
        for one in compare.changes(what, now, had["usual"].get(kind, {}), meanings)
    ]
    has = {
        "odd": [mark for mark, one in zip(marks, odd) if one.harm],
        # A field that a job hides for now keeps its last value.
        "usual": {kind: {**had["usual"].get(kind, {}), **now} for kind, now in usual.items()},
    }
    node.has[check] = json.dumps(has, separators=(",", ":"), sort_keys=True)
    odd = [replace(one, harm=None) if mark in had["odd"] else one for mark, one in zip(marks, odd)]
    found = (
        compare.worst(odd, "the others have", f"{REMEDY} {_IF_MEANT}"),
        compare.worst(changed, "was", f"Set it back, or have it looked at. {_IF_MEANT}"),
    )
    return [result for result in found if result]


@node_check(
    "gpu.alike",
    "The host's GPUs [agree](#comparing) with each other, and with what they had when it last "
    "passed",
    asks=smi.asking({}),
    harm=Harm.SLOWS_JOBS,
)
def gpus_alike(node: Subject) -> list[Result]:
    if not (gpus := smi.visible_gpus(node)):
        return [NO_GPU]
    results = _odd_ones(node, "gpu.alike", "The GPUs", gpu_families(node), gpu_fields.meaning_of)
    for name in dict.fromkeys(gpu.name for gpu in gpus):
        results += _outliers([gpu for gpu in gpus if gpu.name == name])
    if renamed := gpu_fields.renamed_fields(gpus[0]):
        message = f"Not judged: nvidia-smi no longer gives {', '.join(renamed)} in a known form."
        results.append(not_judged(message))
    # `gpu.power` judges the limits, so that one cause is one fault.
    limits_differ = len({(gpu.name, gpu.watts) for gpu in gpus}) > len({gpu.name for gpu in gpus})
    rest = " but for their power limits (see `gpu.power`)" if limits_differ else ""
    return results or [passed(f"The GPUs are alike{rest}, and as they were.")]


def _outliers(gpus: Sequence[GpuState]) -> Iterator[Result]:
    """In figures that are never quite the same."""
    idle = {gpu.index: gpu.celsius for gpu in gpus if gpu.celsius and not gpu.in_use}
    # A GPU is also warm beside others that work.
    if len(idle) == len(gpus):
        usual = statistics.median_low(idle.values())
        if hot := [i for i in idle if idle[i] >= max(usual + _HOTTER_CELSIUS, _HOT_CELSIUS)]:
            message = f"{named(hot)}: {max(idle.values())} C when idle, and the others {usual}."
            yield warned(message, remedy="Unless a job has just ended, check its cooling.")
    usual = statistics.median_low(gpu.corrected for gpu in gpus)
    if noisy := [gpu.index for gpu in gpus if gpu.corrected > max(10 * usual, _MANY_CORRECTIONS)]:
        most = max(gpu.corrected for gpu in gpus)
        message = f"{named(noisy)}: {most} corrected memory errors, and the others {usual}."
        yield warned(message, remedy="Watch `gpu.ecc`.")


@node_check(
    "net.rdma.alike",
    "The rails' adapters agree in firmware and PCIe link, with each other and with their past",
    asks=lambda expected: {"net.rdma": ports.LISTING} if expected.fabrics else {},
    harm=Harm.SLOWS_JOBS,
)
def rails_alike(node: Subject) -> list[Result]:
    if not (families := rail_families(node)):
        return []
    results = _odd_ones(node, "net.rdma.alike", "The adapters", families, ports.MEANINGS.get)
    return results or [passed("The adapters are alike, and as they were.")]
