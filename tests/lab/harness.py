"""A lab that a test owns."""

import contextlib
import shlex
import time

from tests.support import hpcdeploy, hpcdeploy_json


class Lab:
    def __init__(self, folder, text):
        self.file = folder / "lab.yaml"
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
        hpcdeploy("lab", "up", self.file)

    def json(self, command, *arguments, **options):
        return hpcdeploy_json(command, self.file, *arguments, **options)

    def sh(self, host, script, **options):
        return hpcdeploy("lab", "exec", self.file, host, "--", "sh", "-ec", script, **options).stdout.strip()

    def as_ada(self, script, **options):
        return self.sh("head1", f"su - ada -c {shlex.quote(script)}", **options)

    def wait_until(self, host, condition):
        deadline = time.monotonic() + 90
        while self.sh(host, f"if {condition}; then echo yes; fi", code=None) != "yes":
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

    def assert_in_step(self):
        assert self.json("plan", "--exit-code")["changes"] == []


# Like inventories/lab.yaml, with an environment that installs in seconds, on a shared prefix.
SMALL = """\
version: 1
name: small
os: debian-12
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
"""
