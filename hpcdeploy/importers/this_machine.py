"""A cluster file for this machine, which needs no root."""

import json

from hpcdeploy import catalog
from hpcdeploy.agent.probe.system import Describe, Machine
from hpcdeploy.importers.found_hardware import gpus_of, listed_gpus
from hpcdeploy.importers.site import system_name
from hpcdeploy.importers.survey import GPUS
from hpcdeploy.importers.writer import SCHEMA_LINE


def describe_this_machine() -> str:
    try:
        gpus = GPUS.answer()
    except TimeoutError:
        return cluster_file(Describe().answer(), "")
    return cluster_file(Describe().answer(), "" if gpus.code else gpus.out)


def cluster_file(machine: Machine, gpu_listing: str) -> str:
    system = system_name(machine.os_id, machine.os_version)
    found = listed_gpus(gpu_listing)
    models = [
        (g.model if catalog.gpu(g.model) else json.dumps(g.model), g.number)
        for g in gpus_of(gpu_listing)
    ]
    lines = [
        SCHEMA_LINE,
        "# This machine as a one-host cluster. "
        "`hpcdeploy apply` on this file installs and checks its software.",
        "version: 1",
        "name: local",
        *([f"os: {system}"] if system else []),
        *([f"arch: {machine.arch}"] if machine.arch != "x86_64" else []),
        "connection: local",
        "become: false  # no root: only the prefix is written",
        "",
        "nodes:",
        "  here:",
        "    hosts: localhost",
        f"    cpus: {machine.cpus}",
        f"    memory: {machine.memory // 2**20}MiB",
        *(["    gpus:"] if models else []),
        *(f"      - {{model: {model}, count: {count}}}" for model, count in models),
        "",
        *(
            [
                f'nvidia: {{driver: "{found[0][1]}"}}  # limits the choice of CUDA; '
                "it is not changed",
                "",
            ]
            if found
            else []
        ),
        "software:",
        "  prefix: ~/.local/share/hpcdeploy",
        "",
        "environments:",
        "  torch:  # then: source ~/.local/share/hpcdeploy/activate/torch",
        "    recipe: pytorch",
        "    # packages: [transformers]",
    ]
    return "\n".join(lines) + "\n"
