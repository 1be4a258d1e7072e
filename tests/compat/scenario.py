"""One run in a lab that makes every JSON document and every stored format."""

import json
import os
import shlex

import rattler

from tests import containers
from tests.channel import like_conda_forge, served, write_channel
from tests.lab.harness import SMALL, Lab
from tests.support import hpcdeploy, hpcdeploy_json

CHANNEL = "https://conda.example.org/main"
FILE = SMALL.replace("{packages: [bzip2]}", "{packages: [python=3.12, optuna]}").replace(
    "/apps/hpcdeploy}", f"/apps/hpcdeploy, channels: [{CHANNEL}]}}"
)
IMAGES = (
    "images: {{registry: oras://{}/lab, https: false, build: {{tools: {{environment: tools, base: "
    "base}}}}}}\n"
)
LOCKED = f"""\
version: 1
name: locked
os: debian-12
software: {{channels: [{CHANNEL}]}}
environments:
  torch: {{recipe: pytorch, cuda: "12.9"}}
"""
BUNDLED = f"""\
version: 1
name: bundled
os: debian-12
connection: local
become: false
nodes: {{here: {{hosts: localhost}}}}
software: {{prefix: software, channels: [{CHANNEL}]}}
environments:
  tools: {{packages: [numpy]}}
"""
FIT = ("fit", "70B", "--gpus", "4", "--price", "2", "--fabric", "400Gb/s", "--latency", "1s")


def _variables(folder, channel):
    """With CHANNEL as another name for a real one, so that what is kept names no registry."""
    (folder / "config/hpcdeploy").mkdir(parents=True, exist_ok=True)
    (folder / "config/hpcdeploy/config.toml").write_text(
        f'[mirrors]\n"{CHANNEL}" = ["{channel}"]\n'
    )
    return {
        **os.environ,
        **containers.LOGIN,
        "XDG_CONFIG_HOME": str(folder / "config"),
        "SUDO_USER": "admin",
    }


def without_hosts(folder):
    """Gives {name: document}, and leaves locked.yaml and bundled.yaml with locks and bundle."""
    (folder / "bundled.yaml").write_text(BUNDLED)
    (folder / "locked.yaml").write_text(LOCKED)
    commands = {
        "init": ("init",),
        "lint": ("lint", "cluster.yaml"),
        "lock": ("lock", "locked.yaml"),
        "render": ("render", "locked.yaml", "-o", "out"),
        "bundle": ("bundle", "bundled.yaml", "-o", "bundle"),
        "fit": FIT,
        "fit --train": (*FIT[:-2], "--train"),
    }
    with served(write_channel(folder / "channel", like_conda_forge())) as mirror:
        options = {
            "cwd": folder,
            "env": _variables(folder, mirror) | {"XDG_CACHE_HOME": str(folder / "cache")},
        }
        documents = {name: hpcdeploy_json(*words, **options) for name, words in commands.items()}
    documents["schema"] = hpcdeploy_json("schema") | {"schema": {}}
    return documents | {"lint, failing": hpcdeploy_json("lint", "none.yaml", code=2, **options)}


def with_hosts(folder, keep=lambda lab: None):
    """Gives {name: document}. `keep` gets the lab before it ends."""
    variables, documents = _variables(folder, rattler.Channel("conda-forge").base_url), {}
    containers.make_base(folder / "base")

    def here(name, *words, code=0):
        documents[name] = hpcdeploy_json(*words, code=code, cwd=folder, env=variables)
        return documents[name]

    with (
        containers.registry(folder) as registry,
        Lab(folder, FILE + IMAGES.format(registry)) as lab,
    ):

        def as_user(name, line):
            command, rest = line.split(" ", 1)
            documents[name] = json.loads(lab.as_ada(f"hpcdeploy {command} --json {rest}"))
            return documents[name]

        file = lab.file.name
        here("lab up", "lab", "up", file)
        here("image build", "image", "build", file, "-o", "images")
        (pushed,) = here("image push", "image", "push", file, "-o", "images")["images"]
        here("image pull", "image", "pull", pushed["uri"], "--no-https")
        here("image list", "image", "list", f"oras://{registry}/lab", "--no-https")
        here("plan", "plan", file)
        here("apply", "apply", file)
        with lab.edited(("{uid: 2001}", "{uid: 2001, shell: /bin/sh}")):
            hpcdeploy("apply", file, "--no-validate", cwd=folder, env=variables)
            here("rollback", "rollback", file, "--yes", "--no-validate")
        here("rotate-key", "rotate-key", file)
        here("history", "history", file, "--show", "1")
        as_user("submit --dry-run", "submit --env tools --dry-run -- true")
        job = as_user("submit --wait", "submit --env tools --wait -- true")["job_id"]
        as_user("job", f"job status {shlex.quote(job)}")
        as_user("job why", f"job why {shlex.quote(job)}")
        as_user("job stats", f"job stats {shlex.quote(job)}")
        as_user(
            "sweep", "sweep --env tools --trials 2 --study study --param x=int:1:9 -- echo loss={x}"
        )
        with lab.broken("switch", "ip link set node2 mtu 1500", "ip link set node2 mtu 9000"):
            here("validate", "validate", file, "--save-evidence", "evidence.json", code=1)
            here("validate --drain", "validate", file, "--only", "net.mtu.path", "--drain", code=1)
        here("node drain", "node", "drain", file, "node3", "--reason", "a new fan")
        here("status", "status", file, code=None)
        here("run", "run", file, "true")
        here("backup", "backup", file, "-o", "backup.tar.gz")
        here("node resume", "node", "resume", file, "node3")
        here("node history", "node", "history", file)
        keep(lab)
        here("lab down", "lab", "down", file)
    return documents
