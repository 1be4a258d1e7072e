"""The lines of bash that enter a job's environment, image and snapshot."""

from __future__ import annotations

import os

from hpcdeploy.agent.jobs import apptainer, own_environment
from hpcdeploy.agent.jobs.quoting import quoted
from hpcdeploy.agent.jobs.request import Placed
from hpcdeploy.agent.jobs.site import JobSite


def activation(site: JobSite, placed: Placed) -> str:
    software = placed.software
    version, venv, image_file = placed.pinned
    if software.is_own:
        return _own_activation(placed)
    if software.name.startswith("/") or software.is_remote:
        image = quoted(image_file or software.name)
        return f"{_with_apptainer(site, placed)}; export HPCDEPLOY_IMAGE={image}"
    plain = f"{site.prefix}/activate/{'image/' if software.image else ''}{software.name}"
    if image_file:
        return f"source {plain}; export HPCDEPLOY_IMAGE={quoted(image_file)}"
    if not version:
        return f"source {plain}"
    # A host of another architecture has other versions.
    other = f"hpcdeploy: $HOSTNAME lacks {software.name}-{version}, and uses its current one."
    line = (
        f"if [ -e {plain}-{version} ]; then source {plain}-{version}; "
        f'else echo "{other}" >&2; source {plain}; fi'
    )
    if venv:
        line += f'; export VIRTUAL_ENV={quoted(venv)}; export PATH="$VIRTUAL_ENV/bin:$PATH"'
    return line


def _own_activation(placed: Placed) -> str:
    """A scheduler passes the user's variables on, but a login shell on the way resets PATH."""
    chosen = own_environment.variables()
    if snapshot := placed.snapshot:
        folders = chosen.get("PATH", os.defpath).split(":")
        chosen["PATH"] = ":".join(map(snapshot.counterpart, folders))
    words = [f"{name}={quoted(value)}" for name, value in chosen.items()]
    return " ".join(["export", *(words or ["PATH"])])


def _with_apptainer(site: JobSite, placed: Placed) -> str:
    if site.apptainer_hosts:
        return f"source {site.prefix}/activate/apptainer"
    binds = [
        f'[ ! -d {path} ] || export APPTAINER_BIND="${{APPTAINER_BIND:+$APPTAINER_BIND,}}{path}"'
        for path in site.shared
    ]
    folder = quoted(os.path.dirname(apptainer.program(site)))
    return "; ".join([_own_activation(placed), f'PATH="$PATH":{folder}', *binds])


def inside(site: JobSite, placed: Placed, *options: str) -> list[str]:
    """What goes before a command to run it in the image, if there is one."""
    if not placed.software.image:
        return []
    folders = list(placed.request.binds)
    if (snapshot := placed.snapshot) and not site.shares(str(snapshot.project)):
        folders.append(str(snapshot.project))
    binds = [word for folder in folders for word in ("--bind", quoted(folder))]
    return ["apptainer", "--quiet", "exec", "--no-eval", *options, *binds, '"$HPCDEPLOY_IMAGE"']


def entering_snapshot(placed: Placed) -> list[str]:
    if not (snapshot := placed.snapshot):
        return []
    here = snapshot.code / os.path.relpath(os.getcwd(), snapshot.project)
    lines = [f"cd {quoted(str(here))}"]
    python = placed.python
    given = os.environ.get("PYTHONPATH", "").split(":")
    folders = [*given, *(python.import_folders() if python else ())]
    copies = [copy for folder in folders if (copy := snapshot.counterpart(folder)) != folder]
    if copies:
        first = quoted(":".join(dict.fromkeys(copies)))
        lines.append(f"export PYTHONPATH={first}${{PYTHONPATH:+:$PYTHONPATH}}")
    # They would install the copy into the user's environment, in place of the project.
    if project := own_environment.project_folder("pyproject.toml"):
        lines.append(f"export UV_PROJECT=${{UV_PROJECT:-{quoted(str(project))}}}")
    if own_environment.project_folder(".pixi/envs"):
        lines.append("export PIXI_FROZEN=true PIXI_NO_INSTALL=true")
    return lines
