"""A cluster's state as a pyinfra deploy. It reads what state.py makes from our resources.

It has pyinfra's own operation for each thing that pyinfra knows, and one command for a guard with
its script. It keeps no records of ownership, tests no file before it replaces one, and confirms a
change of links or logins without a new connection.
"""

import json
import shlex
from pathlib import Path

from pyinfra import host
from pyinfra.operations import apt, files, python, server, systemd


def command(step, key):
    interpreter = ["python3", "-Ic"] if step.get("is_python") else ["sh", "-ec"]
    return shlex.join(["env", f"HPCDEPLOY_HOST={host.name}", *interpreter, step[key]])


def unless_in_place(step):
    """The argument that makes operations depend on the step's guard."""
    guard = server.shell(f"{command(step, 'guard')} >/dev/null || echo differs")
    return {"_if": lambda: "differs" in guard.stdout_lines}


def attributes(step):
    owners = {"user": step["owner"], "group": step["group"] or step["owner"]}
    return owners | {"mode": f"{step['mode']:o}"}


def packages(step):
    variables = {"SYSTEMD_OFFLINE": "1"} if step["stays_stopped"] else {}
    apt.packages(step["names"], no_recommends=True, _env=variables)


def folder(step):
    files.directory(step["name"], **attributes(step))


def file(step):
    if step["source"]:
        files.put(step["source"], step["name"], create_remote_dir=False, **attributes(step))
    else:
        files.file(step["name"], present=False)


def block(step):
    files.block(step["name"], step["text"], marker="# {mark} hpcdeploy")


def secret(step):
    copy = str(Path(Path(step["name"]).name).absolute())
    if host.name == step["controller"]:
        files.get(step["source"], copy)
    files.put(copy, step["name"], assume_exists=True, create_remote_dir=False, **attributes(step))


def user(step):
    server.group(step["name"], gid=step["gid"])
    server.user(
        step["name"],
        uid=step["uid"],
        group=step["name"],
        home=step["home"],
        shell=step["shell"],
        ensure_home=False,
    )


def script(step):
    if step["uploads"]:
        needed = unless_in_place(step)
        for source, target in host.loop(step["uploads"]):
            files.put(source, target, **needed)
        server.shell(command(step, "script"), **needed)
    else:
        change = " && ".join(command(step, key) for key in ("script", "confirm") if step.get(key))
        server.shell(f"{command(step, 'guard')} || {{ {change}; }}")


def service(step):
    needed = unless_in_place(step)
    if step["before"]:
        server.shell(command(step, "before"), **needed)
    systemd.service(step["name"], restarted=True, enabled=True, daemon_reload=True, **needed)
    server.shell(command(step, "await_ready"), **needed)


OPERATIONS = {
    function.__name__: function
    for function in (packages, folder, file, block, secret, user, script, service)
}

apt.update(cache_time=3600)
for part in host.loop(json.loads(Path("state.json").read_text())):
    # pyinfra orders two hosts' operations only around one that both have. This one is local.
    python.call(name=part["name"], function=lambda: None)
    if host.name in part["hosts"]:
        for step in host.loop(part["steps"]):
            OPERATIONS[step["operation"]](step)
