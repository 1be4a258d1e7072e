"""Lab hosts that nothing was applied to, with scripts in place of GPUs, adapters and PyTorch."""

import json

from hpcdeploy.spec import loader
from hpcdeploy.spec.lab import lab_folder
from tests.lab.harness import Lab
from tests.standins import devinfo, nvlinks, smi_program, smi_xml
from tests.support import run

HOSTS = ["gpu1", "gpu2", "gpu3"]
MANAGEMENT = {"mgmt": {"subnet": "10.77.0.0/24"}}
# What the stand-in for PyTorch measures, in GB/s and TFLOPS, on a healthy H100.
FIGURES = {"compute": 700, "memory": 2600, "transfer": 50, "within": 470, "across": 370}
PYTORCH = """\
#!/usr/bin/python3 -IS
import json, os, sys
own, source = json.load(open("/opt/figures.json")), sys.argv[2]
for name, value in own["needs"].items():
    if value not in os.environ.get(name, ""):
        sys.exit(f"ImportError: {name} lacks {value}")
if "all_reduce" in source:
    world = int(os.environ["WORLD_SIZE"])
    seconds = 2 * (world - 1) / world / own["across" if world > own["count"] else "within"]
    print(json.dumps({"world": world, "bytes": 10**9, "seconds": seconds, "wrong": 0}))
elif "bad_words" in source:
    index = int(os.environ["LOCAL_RANK"])
    burned = {"first": 700, "last": 690, "celsius": "80", "bad_words": 0, "bad_products": 0}
    print(json.dumps({"index": index} | burned | (own["burned"] if index == 7 else {})))
elif "multiplies" in source:
    for index in range(own["count"]):
        right = {"index": index, "multiplies": True, "copies": True, "under_load": ""}
        print(json.dumps(right | {key: own[key] for key in ("compute", "memory", "transfer")}))
else:
    print("yes")
"""
_RESET = """
umount -q /sys/class /proc/driver || true
rm -rf /usr/local/bin/* /opt/*; : > /etc/environment
mkdir -p /opt/torch/bin /opt/hpcdeploy/activate
echo export CONDA_PREFIX=/opt/torch > /opt/hpcdeploy/activate/torch
cat > /opt/torch/bin/python; chmod 755 /opt/torch/bin/python
"""


def cluster_file(model="h100-sxm", count=8, hosts="gpu[1-2]", fabrics=(), group=None, **top):
    """By default it declares an environment with PyTorch. A key that is None is left out."""
    networks = MANAGEMENT | {
        f"ib{n}": {"subnet": f"10.{n}.0.0/24", "kind": "infiniband"} | fabric
        for n, fabric in enumerate(fabrics)
    }
    addresses = {name: own["subnet"].replace("0/24", "10 + n") for name, own in networks.items()}
    gpus = {"hosts": hosts, "addresses": addresses, "gpus": {"model": model, "count": count}}
    document = {
        "version": 1,
        "name": "gpus",
        "os": "debian-12",
        "connection": "lab",
        "manage": ["network"],
        "ssh": {"network": "mgmt"},
        "networks": networks,
        "nodes": {"gpu": gpus | (group or {})},
        "environments": {"torch": {"packages": ["pytorch"], "cuda": "12.9"}},
    } | top
    return json.dumps({key: value for key, value in document.items() if value is not None})


def printing(text):
    return f"cat <<'END'\n{text}\nEND"


def rails(**last):
    """ibv_devinfo with eight adapters. Keywords change the last."""
    return printing("".join(devinfo(f"mlx5_{n}") for n in range(7)) + devinfo("mlx5_7", **last))


class GpuHosts(Lab):
    def __init__(self, folder, text):
        super().__init__(folder, text)
        self.folder = lab_folder(loader.load(self.file)[0])

    def install_programs(self, host, **scripts):
        """Before the host's own on the PATH. In a name, `__` stands for a hyphen."""
        for name, script in scripts.items():
            path = f"/usr/local/bin/{name.replace('__', '-')}"
            self.sh(host, f"cat > {path}; chmod 755 {path}", input=f"#!/bin/sh\n{script}\n")

    def sh(self, host, script, **options):
        """Also on a host that the file does not name."""
        return run("ssh", "-F", self.folder / "ssh_config", host, f"set -e; {script}", **options)

    def reset(self):
        """Two healthy hosts with eight H100s, and a third that a file may name."""
        self.declare()
        for host in HOSTS:
            self.sh(host, _RESET, input=PYTORCH)
            self.install_programs(
                host, nvidia__smi=smi_program(smi_xml(), nvlinks(*[18] * 8)), dmesg="true"
            )
        self.measures()

    def declare(self, *arguments, **keys):
        self.file.write_text(cluster_file(*arguments, **keys))

    def everywhere(self, **scripts):
        for host in HOSTS:
            self.install_programs(host, **scripts)

    def measures(self, hosts=HOSTS, **changed):
        usual = FIGURES | {"count": 8, "needs": {}, "burned": {}}
        for host in hosts:
            self.sh(host, "cat > /opt/figures.json", input=json.dumps(usual | changed))

    def verdicts(self, check, *flags):
        """The status of each host, and all messages."""
        document = self.json("validate", "--only", check, *flags, code=None)
        found = [one for one in document.get("checks", ()) if one["id"] == check]
        order = ["skip", "pass", "warn", "fail"]
        found.sort(key=lambda one: order.index(one["status"]))
        self.messages = " ".join(one["message"] for one in (*found, *document["problems"]))
        return {host: one["status"] for one in found for host in one["hosts"]}
