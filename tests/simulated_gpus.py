"""The lab's simulated GPUs in a folder, for tests that need no lab."""

import os
import subprocess
import sys
from pathlib import Path

from hpcdeploy.lab import gpus
from hpcdeploy.spec import loader

STANDINS = Path(gpus.__file__).with_name("standins")
_FILE = "version: 1\nname: c\nnodes: {{g: {{hosts: {}, gpus: {{model: {}, count: {}}}}}}}\n"


class SimulatedGpus:
    """Programs that run with `variables` find nvidia-smi, dmesg and lab-gpu-load."""

    def __init__(self, root, model="h100-sxm", count=8, host="gpu1"):
        self.root = root
        for folder in ("bin", "etc/lab", "run", "var/lib/lab-faults"):
            (root / folder).mkdir(parents=True, exist_ok=True)
        (root / "gpus.yaml").write_text(_FILE.format(host, model, count))
        cluster, _ = loader.load(root / "gpus.yaml")
        self._gpus = root / "etc/lab/gpus"
        self._gpus.write_text(gpus.describe(cluster, cluster.hosts[host]))
        (root / "etc/lab/gpu.xml").symlink_to(STANDINS / "gpu.xml")
        smi = (STANDINS / "nvidia-smi").read_text().replace("/usr/bin/python3", sys.executable, 1)
        dmesg = (STANDINS / "dmesg").read_text()
        for name, text in {"nvidia-smi": smi, "lab-gpu-load": smi, "dmesg": dmesg}.items():
            (root / "bin" / name).write_text(text)
            (root / "bin" / name).chmod(0o755)
        self.variables = {"LAB_ROOT": str(root), "PATH": f"{root}/bin:{os.environ['PATH']}"}

    def sh(self, script):
        return subprocess.check_output(["sh", "-ec", script], env=self.variables, text=True)

    def fault(self, kind):
        (self.root / "var/lib/lab-faults" / kind).touch()

    def change(self, index, **values):
        """The names are those of the placeholders in the stand-in's gpu.xml."""
        lines = self._gpus.read_text().splitlines()
        lines[index] += "".join(f"\t{name}={value}" for name, value in values.items())
        self._gpus.write_text("\n".join(lines) + "\n")
