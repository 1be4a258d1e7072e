"""The NCCL checks from launch to verdict, under real Slurm.

Scripts stand in for GPUs, adapters and nccl-tests.
"""

import pytest

from tests.lab.harness import Lab
from tests.standins import devinfo, nvlinks, smi_program, smi_xml
from tests.support import checks, finding, needs_root

pytestmark = [needs_root, pytest.mark.slow]

NODES = ["gpu1", "gpu2", "gpu3", "gpu4"]
FILE = """\
version: 1
name: standins
os: debian-12
connection: lab
networks: {cluster: {subnet: 10.77.0.0/24}}
nodes:
  head: {hosts: head1, roles: [controller, login], addresses: {cluster: 10.77.0.1}}
  h100: {hosts: "gpu[1-4]", addresses: {cluster: 10.77.0.10 + n}, cpus: 2, gpus: {model: h100-sxm, count: 8}}
users: {ada: {uid: 2001}}
scheduler: {kind: slurm}
"""
# Any job with gpu3 in it is slow, and gpu3 uses sockets. It runs only if Slurm gave it all the GPUs
# and CPUs.
ALL_REDUCE = """
[ "$CUDA_VISIBLE_DEVICES $SLURM_CPUS_ON_NODE" = "0,1,2,3,4,5,6,7 2" ]
rate=480; via=IB/0/GDRDMA
if [ "$SLURM_NNODES" != 1 ] && scontrol show hostnames | grep -qx gpu3; then rate=3.1; fi
if [ "$SLURMD_NODENAME" = gpu3 ]; then via=Socket/0; fi
echo "$SLURMD_NODENAME:1:1 [0] NCCL INFO Bootstrap: Using eth0:10.77.0.1<0>"
echo "$SLURMD_NODENAME:1:1 [0] NCCL INFO Channel 00/0 : 0[0] -> 8[0] [send] via NET/$via"
[ "$SLURM_PROCID" != 0 ] || echo "  4294967296  1073741824  float  sum  -1  1  1  $rate  0  1  1  $rate  0"
"""
# The connecting end prints the table. gpu2 is slow at either end.
WRITE_BW = """
case "$(hostname) $*" in gpu2* | *10.77.0.12) rate=190 ;; *) rate=380 ;; esac
echo " #bytes #iterations BW peak[Gb/sec] BW average[Gb/sec] MsgRate[Mpps]"
echo " 65536 1000 0.00 $rate 0.7"
"""


def test_the_host_on_sockets_and_the_host_with_a_slow_rail_are_named(tmp_path):
    programs = {
        "nvidia-smi": smi_program(smi_xml(), nvlinks(*[18] * 8)),
        "ibv_devinfo": f"echo '{devinfo()}'",
        "all_reduce_perf": ALL_REDUCE,
        "ib_write_bw": WRITE_BW,
    }
    with Lab(tmp_path, FILE) as lab:
        lab.apply()
        for node in NODES:
            for name, script in programs.items():
                lab.sh(
                    node,
                    f"cd /usr/local/bin; cat > {name}; chmod 755 {name}",
                    input=f"#!/bin/sh -e\n{script}\n",
                )
        document = lab.json(
            "validate", "--only", "nccl,scheduler.resources,net.rdma", "--level", "full", code=1
        )
    assert checks(document, "fail") == {
        "nccl.allreduce.cluster": ["gpu3"],
        "net.rdma.writes": ["gpu2"],
    }
    assert checks(document, "warn") == {"nccl.transport": ["gpu3"]}
    passed = checks(document, "pass")
    assert (
        passed["nccl.allreduce.node"]
        == passed["nccl.interface"]
        == passed["scheduler.resources"]
        == NODES
    )
    assert finding(document, "nccl.transport", "pass")["message"] == "NCCL uses IB with GPUDirect."
    assert (
        "rail mlx5_0: 23.8 GB/s, under the floor of 35"
        in finding(document, "net.rdma.writes")["message"]
    )
