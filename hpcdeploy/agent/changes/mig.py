"""Splits GPUs into their MIG instances. Those do not outlast a boot, so this runs at each."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from hpcdeploy.agent.changes.steps import Step, call

# They hold the GPUs open, which keeps MIG's mode from changing.
_CLIENTS = """\
running=$(for unit in nvidia-dcgm-exporter nvidia-dcgm; do ! systemctl is-active -q $unit || echo $unit; done)
trap '[ -z "$running" ] || systemctl start --no-block $running' EXIT
[ -z "$running" ] || systemctl stop $running
"""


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


def layout_steps(layouts: Sequence[Sequence[str]]) -> Iterator[Step]:
    listing = call("nvidia-smi", "-L")
    modes = call(
        "nvidia-smi", "--query-gpu=mig.mode.current", "--format=csv,noheader"
    ).stdout.splitlines()
    if (
        listing.returncode
        or len(present := instances(listing.stdout)) != len(layouts)
        or len(modes) != len(layouts)
    ):
        yield Step(
            f"split the GPUs, once nvidia-smi lists all {len(layouts)}",
            "nvidia-smi -L; exit 1",
            harms_jobs=True,
        )
        return
    for index, (wanted, have, mode) in enumerate(zip(layouts, present, modes)):
        enabled, smi = mode.strip() == "Enabled", f"nvidia-smi mig -i {index}"
        if (sorted(wanted), bool(wanted)) == (have, enabled):
            continue
        # Both fail where there is nothing to destroy. If an instance is in use, what follows fails.
        lines = [f"{smi} -dci || true", f"{smi} -dgi || true"] if enabled else []
        if enabled != bool(wanted):
            now = f"nvidia-smi -i {index} --query-gpu=mig.mode.current --format=csv,noheader"
            lines.append(f"nvidia-smi -i {index} -mig {int(bool(wanted))}")
            lines.append(
                f'[ "$({now})" = {"Enabled" if wanted else "Disabled"} ] || nvidia-smi -i '
                f"{index} --gpu-reset"
            )
        lines += (
            [f"{smi} -cgi {','.join(sorted(wanted, key=_creation_order))} -C"] if wanted else []
        )
        what = (
            f"GPU {index}: {', '.join(have) or 'whole'} -> {', '.join(sorted(wanted)) or 'whole'}"
        )
        yield Step(what, _CLIENTS + "\n".join(lines), harms_jobs=True, replaces=bool(have))
