"""Drives a lab through the stories of tests/scenarios.py, and through the soak."""

import contextlib
import json
import shlex
import threading
import time

from hpcdeploy.agent.healing.node import BOOTING_SECONDS
from tests.scenarios import NODES
from tests.support import hpcdeploy

_SLOW_START = "/etc/systemd/system/slurmd.service.d/slow.conf"


class Driver:
    def __init__(self, lab):
        self.lab = lab
        self.wait = time.sleep

    def run(self, command, *arguments, code=0):
        words = (*command.split(), self.lab.file, *arguments, "--json")
        return json.loads(hpcdeploy(*words, code=code).stdout)

    def apply(self, replacement):
        self.lab.file.write_text(self.lab.file.read_text().replace(*replacement))
        self.lab.apply("--yes")

    def until(self, holds, seconds=300):
        deadline = time.monotonic() + seconds
        while not holds():
            assert time.monotonic() < deadline, f"It never held: {self.reasons()}"
            time.sleep(5)

    def reasons(self):
        lines = self.lab.sh("head1", "sinfo -hNR -o '%N %E'").splitlines()
        return dict(line.split(" ", 1) for line in lines)

    def forget(self):
        """So that one story's faults are no strikes in the next."""
        files = "/var/lib/hpcdeploy/healing/node-events.jsonl /var/lib/hpcdeploy/healing/nodes.json"
        self.lab.sh("head1", f"flock /run/hpcdeploy-healing.lock.nodes rm -f {files}")

    def fault(self, kind, node, *flags, code=0):
        hpcdeploy("lab", "fault", self.lab.file, kind, node, *flags, code=code)

    def mend(self, kind, node):
        self.fault(kind, node, "--clear")

    def scontrol(self, *words):
        self.lab.sh("head1", shlex.join(["scontrol", "update", *words]))

    def systemctl(self, host, verb, unit):
        self.lab.sh(host, f"systemctl {verb} {unit}")

    def submit(self, seconds, node=None):
        where = f"--nodelist={node}" if node else ""
        return self.lab.as_ada(f"sbatch --parsable --exclusive {where} --wrap 'sleep {seconds}'")

    def job(self, job):
        listed = self.lab.sh("head1", f"squeue -h -t all -j {job} -o '%T %N'")
        state, _, node = listed.partition(" ")
        return state, node or None

    def cancel(self, job):
        self.lab.sh("head1", f"scancel {job}")

    def crash(self, node):
        self.lab.sh(node, "systemctl reboot --force", code=None)

    def wait_out_the_boot(self):
        for node in NODES:
            time.sleep(max(BOOTING_SECONDS - int(self.lab.sh(node, "ps -o etimes= -p 1")), 0))

    def while_waiting(self, meanwhile, command, *arguments):
        with self.lab.started(command.split(), *arguments) as run:
            run.until("Waiting for job")
            meanwhile()
            return run.end(code=1)

    @contextlib.contextmanager
    def slow_boots(self, seconds):
        for node in NODES:
            unit = f"[Service]\nExecStartPre=sleep {seconds}\nTimeoutStartSec=300\n"
            self.lab.sh(node, f"cat > {_SLOW_START}", input=unit)
        try:
            yield
        finally:
            for node in NODES:
                self.lab.sh(node, f"rm {_SLOW_START}; systemctl daemon-reload")

    @contextlib.contextmanager
    def noting_reasons(self, seen):
        ended = threading.Event()

        def note():
            while not ended.wait(6):
                seen.update(self.reasons().values())

        noting = threading.Thread(target=note)
        noting.start()
        try:
            yield
        finally:
            ended.set()
            noting.join()
