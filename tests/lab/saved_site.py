"""A lab whose disks are saved once, so that each test can damage it and start afresh."""

import json
import shlex

from hpcdeploy.spec import loader
from hpcdeploy.spec.lab import lab_folder
from tests.lab.harness import Lab
from tests.support import hpcdeploy, run

FILE = """\
version: 1
name: site
os: debian-12
connection: lab
networks: {cluster: {subnet: 10.77.0.0/24, mtu: 9000}}
nodes:
  head: {hosts: head1, roles: [controller, login], addresses: {cluster: 10.77.0.1}}
  compute: {hosts: "node[1-2]", addresses: {cluster: 10.77.0.10 + n}, cpus: 2, memory: 4GiB}
storage:
  home: {kind: external, path: /home}
  apps: {kind: external, path: /apps}
software: {prefix: /apps/hpcdeploy}
users:
  ada: {uid: 2001, account: vision, groups: [video, sudo], ssh_keys: [*first]}
  lin: {uid: 2002, account: speech, ssh_keys: [*second]}
scheduler:
  accounts: {vision: {}, speech: {}}
  partitions:
    batch: {default: true, max_time: 30m}
environments:
  tools: {packages: [python=3.12, optuna]}
variables: {HF_HOME: /data/hf}
"""


def said(document):
    """All that a command's document holds, as text to search."""
    return json.dumps(document)


class Site(Lab):
    def __init__(self, folder, text):
        super().__init__(folder, text)
        self.folder = lab_folder(loader.load(self.file)[0])
        self._saved = folder / "saved"

    def run(self, command, *arguments):
        """Its JSON document, with the exit code under `code`."""
        words = (command, self.file, *arguments, "--json")
        done = hpcdeploy(*words, code=None, cwd=self.file.parent)
        print(f"{command} {arguments} gave {done.returncode}: {done.stdout[:3000]}")
        return json.loads(done.stdout) | {"code": done.returncode}

    def apply(self, *arguments):
        return self.run("apply", "--no-validate", *arguments)

    def deploy(self, *arguments):
        """An apply that a test builds on."""
        document = self.apply("--yes", *arguments)
        assert document["code"] == 0, document["problems"]

    def edit(self, *replacements):
        text = self.file.read_text()
        for old, new in replacements:
            assert old in text
            text = text.replace(old, new)
        self.file.write_text(text)

    def as_user(self, user, script, **options):
        return self.sh("head1", f"su - {user} -c {shlex.quote(script)}", **options)

    def install_programs(self, host, **scripts):
        """Before the host's own on the PATH. In a name, `__` stands for a hyphen."""
        for name, script in scripts.items():
            path = f"/usr/local/bin/{name.replace('__', '-')}"
            self.sh(host, f"cat > {path}; chmod 755 {path}", input=f"#!/bin/sh\n{script}\n")

    def start_job(self, user, *options):
        """It runs until the user's home has a file `finish`."""
        script = "until [ -e finish ]; do sleep 0.3; done"
        words = ["sbatch", "--parsable", "--no-requeue", *options, "--wrap", script]
        job = self.as_user(user, shlex.join(words))
        self.wait_until("head1", f"squeue -h -t R -j {job} | grep -q .")
        return job

    def save(self):
        """Keeps the file and the hosts' disks. The hosts are off afterwards."""
        self._text = self.file.read_text()
        for host in reversed(loader.load(self.file)[0].hosts):
            self.sh(host, "systemctl poweroff --no-block", code=None)
        self.wait_until("switch", f"! pgrep -f -- '[=]{self.folder}/hosts/' >/dev/null")
        run("cp", "-a", self.folder, self._saved)

    def restore(self):
        self.file.write_text(self._text)
        hpcdeploy("lab", "down", self.file)
        run("cp", "-a", self._saved, self.folder)
        self.up()

    def __exit__(self, *_):
        super().__exit__()
        run("rm", "-rf", self._saved)
