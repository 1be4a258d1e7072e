"""Times the healer on 1,000 reports at once, and the checks around a job on a host whose nvidia-smi
takes 3 s.

The programs are those that hosts get. Scripts stand in for Slurm's commands and for nvidia-smi.
Exits 1 if a target is missed.
"""

import os
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from hpcdeploy.agent.healing import reports
from hpcdeploy.agent.healing.observations import NodeReport
from hpcdeploy.agent.healing.record import Fault
from hpcdeploy.components import desired_state
from hpcdeploy.spec import loader
from tests.standins import nvlinks, smi_program, smi_xml, write_programs

NODES = [f"g{number}" for number in range(1, 1001)]
CLUSTER = """\
version: 1
name: bench
os: debian-13
nodes:
  head: {hosts: head1, roles: [controller]}
  gpu: {hosts: "g[1-1000]", cpus: 8, gpus: {model: h100-sxm, count: 8}}
scheduler: {}
checks: {gpu.driver: {skip: there is no CUDA here}}
"""
PLACES = r"/run/hpcdeploy|/var/lib/hpcdeploy|/etc/slurm"


def install(folder: Path) -> None:
    (folder / "cluster.yaml").write_text(CLUSTER)
    cluster = loader.load(folder / "cluster.yaml")[0]
    (folder / "own").mkdir()
    for part in desired_state(cluster, {}, cluster.select(["head1", "g1"])):
        for file in part.resources:
            if file.name in (f"/etc/slurm/{n}" for n in ("heal", "healing.json", "health-check")):
                text = re.sub(PLACES, f"{folder}/own", file.content.decode())
                (folder / "own" / Path(file.name).name).write_text(text)


def seconds(folder: Path, program: str, *arguments: str) -> float:
    variables = {"PATH": f"{folder}:/usr/bin:/bin", "SLURMD_NODENAME": "g1"}
    started = time.perf_counter()
    subprocess.run(
        ["python3", "-IS", folder / "own" / program, *arguments], env=variables, check=True
    )
    return time.perf_counter() - started


def extra(name: str) -> str:
    report = NodeReport(1, "boot", "kind", ("host.disk",), (Fault("gpu.ecc", f"GPU of {name}."),))
    return shlex.split(reports.writing(name, reports.Extra("", report)).script)[3].partition("=")[2]


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        install(folder)
        (folder / "nodes").write_text("".join(f"{n}|p|mixed|1|1||none\n" for n in NODES))
        (folder / "extras").write_text("".join(f"{n}|{extra(n)}\n" for n in NODES))
        write_programs(
            folder,
            sinfo=f'case "$*" in *Extra*) cat {folder}/extras;; *) cat {folder}/nodes;; esac',
            scontrol=f'echo "$3" >> {folder}/commands',
            dmesg="",
            **{
                "systemd-run": "",
                "nvidia-smi": "sleep 3\n" + smi_program(smi_xml(), nvlinks(*[18] * 8)),
            },
        )
        healer = seconds(folder, "heal")
        commands = (folder / "commands").read_text().count("State=DRAIN")
        written = sum(file.stat().st_size for file in (folder / "own/bench").iterdir())
        seconds(folder, "health-check")
        around = statistics.median(
            sum(
                seconds(folder, "health-check", occasion)
                for occasion in ("before-job", "after-job")
            )
            for _ in range(7)
        )
    print(f"On {os.cpu_count()} CPUs")
    print(
        f"1,000 reports: {healer:.2f} s, {commands} scontrol, {written / 1e6:.1f} MB    target: 2 s"
    )
    print(f"Before and after a job: {around:.2f} s    target: under 0.5 s")
    return int(healer > 2 or not commands or around >= 0.5)


if __name__ == "__main__":
    sys.exit(main())
