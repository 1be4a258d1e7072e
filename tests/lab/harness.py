"""A lab that a test owns."""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import time

from hpcdeploy.spec import loader
from hpcdeploy.spec.lab import lab_folder
from tests.support import BIN, gist, hpcdeploy, hpcdeploy_json

# As changes in the small lab.
SITE_FILES = {
    "file:/apps/hpcdeploy/site.json": ["head1"],
    "file:/etc/hpcdeploy/site.json": ["head1"],
}
_ONLY_UNDOES = re.compile(
    r"This plan:(\n  - undoes entry \d+ of the history, by \S+ at \S+"
    r"( and \d+ after it,?)?(( also)? in \S+( \(\d+ in all\))?)?)+"
)


class Started:
    def __init__(self, process):
        self.process, self.said = process, ""

    def until(self, cue):
        for line in self.process.stderr:
            self.said += line
            if cue in line:
                return line
        raise AssertionError(f"It never said {cue!r}:\n{self.said}{self.process.stdout.read()}")

    def end(self, code=0):
        out, err = self.process.communicate(timeout=600)
        self.said += err
        assert (self.process.returncode, "Traceback" in err) == (code, False), self.said + out
        return json.loads(out)


class Lab:
    def __init__(self, folder, text, *flags, name="lab.yaml"):
        self.flags = flags
        self.file = folder / name
        self.file.write_text(text)

    def __enter__(self):
        try:
            self.up()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        hpcdeploy("lab", "down", self.file)

    def up(self):
        hpcdeploy("lab", "up", self.file, *self.flags)

    def json(self, command, *arguments, **options):
        return hpcdeploy_json(command, self.file, *arguments, **options)

    def sh(self, host, script, **options):
        return hpcdeploy(
            "lab", "exec", self.file, host, "--", "sh", "-ec", script, **options
        ).stdout.strip()

    def as_ada(self, script, **options):
        return self.sh("head1", f"su - ada -c {shlex.quote(script)}", **options)

    def wait_until(self, host, condition, seconds=90):
        deadline = time.monotonic() + (600 if self.flags else seconds)
        # It looks on the host, since starting hpcdeploy for each look would take a whole core.
        look = f"if {condition}; then echo yes; break; fi"
        script = f"for _look in $(seq 30); do {look}; sleep 0.5; done"
        while self.sh(host, script, code=None) != "yes":
            assert time.monotonic() < deadline, f"{condition} never held on {host}"
            time.sleep(0.5)

    @contextlib.contextmanager
    def broken(self, host, damage, repair):
        self.sh(host, damage)
        try:
            yield
        finally:
            self.sh(host, repair)

    @contextlib.contextmanager
    def edited(self, *replacements):
        """The cluster file with each (old, new) replaced."""
        original = text = self.file.read_text()
        for old, new in replacements:
            assert old in text
            text = text.replace(old, new)
        self.file.write_text(text)
        try:
            yield
        finally:
            self.file.write_text(original)

    def apply(self, *arguments, **options):
        """Agrees to undo earlier entries, as tests put a shared lab back, and to nothing else."""
        expected = options.pop("code", 0)
        command = ("apply", self.file, "--no-validate", *arguments, "--json")
        done = hpcdeploy(*command, code=None, **options)
        if any(_ONLY_UNDOES.fullmatch(p["message"]) for p in json.loads(done.stdout)["problems"]):
            done = hpcdeploy(*command, "--yes", code=None, **options)
        assert expected in (None, done.returncode), gist(done)
        return json.loads(done.stdout)

    @contextlib.contextmanager
    def started(self, command, *arguments, **options):
        """A command that runs beside the test."""
        pipes = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            "text": True,
        }
        # A test run in the background would pass on that it ignores Ctrl-C.
        words = [
            "env",
            "--default-signal=INT",
            BIN / "hpcdeploy",
            *([command] if isinstance(command, str) else command),
            self.file,
            *arguments,
            "--json",
        ]
        with subprocess.Popen(words, **pipes, **options) as run:
            try:
                yield Started(run)
            finally:
                run.kill()

    @contextlib.contextmanager
    def job(self, *options):
        """A running job of ada's, which ends well when it is told to."""
        self.as_ada("rm -f finish")
        script = "until [ -e finish ]; do sleep 0.3; done"
        job = self.as_ada(
            shlex.join(["sbatch", "--parsable", "--no-requeue", *options, "--wrap", script])
        )
        try:
            self.wait_until("head1", f"squeue -h -t R -j {job} | grep -q .")
            yield job
        finally:
            self.sh("head1", f"scancel {job}", code=None)
            self.wait_until("head1", '[ -z "$(squeue -h)" ]')

    def finish(self, job):
        assert self.sh("head1", f"squeue -h -j {job} -o %T") == "RUNNING"
        self.as_ada("touch finish")
        self.wait_until(
            "head1", f"scontrol show job {job} | grep -qvz 'JobState=\\(RUNNING\\|COMPLETING\\)'"
        )
        assert "JobState=COMPLETED" in self.sh("head1", f"scontrol show job {job}")

    def node_states(self):
        lines = self.sh("head1", "sinfo -hN -p batch -o '%N %T %E'").splitlines()
        return dict(line.removesuffix(" none").split(" ", 1) for line in lines)

    def reinstall(self, host):
        """Gives the host an empty disk, and a new host key."""
        folder = lab_folder(loader.load(self.file)[0]) / "hosts" / host
        self.sh(host, "systemctl poweroff --force", code=None)
        self.wait_until(
            "switch", f"! pgrep -f -- '[-]-directory={folder}/' >/dev/null && umount {folder}/root"
        )
        shutil.rmtree(folder)
        self.up()

    def ssh_wrapper(self, folder):
        """Gives a folder for the PATH, whose ssh leads to the lab and nowhere else."""
        config = lab_folder(loader.load(self.file)[0]) / "ssh_config"
        folder.mkdir(exist_ok=True)
        (folder / "ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {config} "$@"\n')
        (folder / "ssh").chmod(0o755)
        return folder

    def install(self, host, *packages):
        """As an admin would have before. The lab has them if the file names them."""
        install = f"apt-get install -qy --no-install-recommends {' '.join(packages)}"
        self.sh(host, f"apt-get update -qq; DEBIAN_FRONTEND=noninteractive {install}")

    def restart(self, *hosts):
        """From power off, so that nothing is left of their links."""
        folder = lab_folder(loader.load(self.file)[0]) / "hosts"
        for host in hosts:
            self.sh(host, "systemctl poweroff --no-block", code=None)
        for host in hosts:
            self.wait_until("switch", f"! pgrep -f -- '[=]{folder}/{host}/' >/dev/null")
        self.up()

    def assert_in_step(self):
        assert self.json("plan", "--exit-code")["changes"] == []


def on_slurm(text):
    """A cluster file for Debian 13, changed to the release of Slurm in LAB_SLURM."""
    release = os.environ.get("LAB_SLURM", "24.11")
    if release == "22.05":
        return text.replace("os: debian-13", "os: debian-12")
    if release == "24.11":
        return text
    return text.replace("\nscheduler:\n", f'\nscheduler:\n  version: "{release}"\n')


# Like inventories/lab.yaml, with an environment that installs in seconds, on a shared prefix.
SMALL = on_slurm("""\
version: 1
name: small
os: debian-13
connection: lab
networks:
  cluster: {subnet: 10.77.0.0/24, mtu: 9000}
nodes:
  head: {hosts: head1, roles: [controller, login], addresses: {cluster: 10.77.0.1}}
  compute: {hosts: "node[1-3]", addresses: {cluster: 10.77.0.10 + n}, cpus: 2, memory: 4GiB}
storage:
  home: {kind: external, path: /home}
  apps: {kind: external, path: /apps}
software: {prefix: /apps/hpcdeploy}
users:
  ada: {uid: 2001}
scheduler:
  partitions:
    batch: {nodes: [compute], default: true}
    short: {nodes: [node1], max_time: 30m}
environments:
  tools: {packages: [bzip2]}
""")
