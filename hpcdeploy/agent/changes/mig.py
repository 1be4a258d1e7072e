"""Splits GPUs into their MIG instances. Those do not outlast a boot, so this runs at each."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hpcdeploy.agent.changes.steps import Step, call

# They hold the GPUs open, which keeps MIG's mode from changing.
_CLIENTS = """\
running=$(for unit in nvidia-dcgm-exporter nvidia-dcgm; do ! systemctl is-active -q $unit || echo $unit; done)
trap '[ -z "$running" ] || systemctl start --no-block $running' EXIT
[ -z "$running" ] || systemctl stop $running
"""


class Split(NamedTuple):
    """How a GPU is split now."""

    is_enabled: bool
    profiles: list[str]


def instances(listing: str) -> list[list[str]]:
    """Each GPU's profiles, from `nvidia-smi -L`."""
    return [
        sorted(re.findall(r"(?m)^\s+MIG (\S+)", gpu))
        for gpu in re.split(r"(?m)^GPU [0-9]+:", listing)[1:]
    ]


def _creation_order(profile: str) -> tuple[int, int]:
    """Three slices take half of the memory, and fit with the rest only in the upper half.

    So they go first.
    """
    slices, size = map(int, re.findall("[0-9]+", profile))
    return -size, slices != 3


def _read() -> list[Split]:
    """Nothing, while nvidia-smi does not list each GPU."""
    listing = call("nvidia-smi", "-L")
    query = call("nvidia-smi", "--query-gpu=mig.mode.current", "--format=csv,noheader")
    modes = query.stdout.splitlines()
    present = instances(listing.stdout)
    if listing.returncode or len(modes) != len(present):
        return []
    return [Split(mode.strip() == "Enabled", own) for mode, own in zip(modes, present)]


def _splitting(index: int, wanted: Sequence[str], found: Split) -> Step:
    gpu = f"nvidia-smi -i {index}"
    mig = f"nvidia-smi mig -i {index}"
    lines = []
    if found.is_enabled:
        # Both fail where there is nothing to destroy. If an instance is in use, what follows fails.
        lines += [f"{mig} -dci || true", f"{mig} -dgi || true"]
    if found.is_enabled != bool(wanted):
        mode = f"$({gpu} --query-gpu=mig.mode.current --format=csv,noheader)"
        lines.append(f"{gpu} -mig {int(bool(wanted))}")
        lines.append(f'[ "{mode}" = {"Enabled" if wanted else "Disabled"} ] || {gpu} --gpu-reset')
    if wanted:
        lines.append(f"{mig} -cgi {','.join(sorted(wanted, key=_creation_order))} -C")
    before = ", ".join(found.profiles) or "whole"
    what = f"GPU {index}: {before} -> {', '.join(sorted(wanted)) or 'whole'}"
    return Step(what, _CLIENTS + "\n".join(lines), harms_jobs=True, replaces=bool(found.profiles))


def split_steps(layouts: Sequence[Sequence[str]], gpus: Sequence[Split]) -> Iterator[Step]:
    if len(gpus) != len(layouts):
        what = f"split the GPUs, once nvidia-smi lists all {len(layouts)}"
        yield Step(what, "nvidia-smi -L; exit 1", harms_jobs=True)
        return
    for index, (wanted, found) in enumerate(zip(layouts, gpus)):
        if found != Split(bool(wanted), sorted(wanted)):
            yield _splitting(index, wanted, found)


def layout_steps(layouts: Sequence[Sequence[str]]) -> Iterator[Step]:
    return split_steps(layouts, _read())
