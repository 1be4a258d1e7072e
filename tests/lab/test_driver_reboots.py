"""Reboots for a new driver, on hosts with no scheduler."""

import pytest

from tests.lab import drivers
from tests.lab.saved_site import Site, said
from tests.support import needs_root

pytestmark = [needs_root, pytest.mark.slow]

GPU_HOSTS = ["gpu1", "gpu2", "gpu3"]
WITHOUT_SCHEDULER = """\
version: 1
name: drivers
os: debian-12
connection: lab
manage: [nvidia]
nodes:
  gpu: {hosts: "gpu[1-3]", gpus: {model: l40s, count: 1}}
nvidia: {driver: "570", repository: "file:/srv/nvidia"}
"""
# The host looks like one with its own kernel, on which driver 570 is loaded.
LOADED = {
    "systemd__detect__virt": "exit 1",
    "cat": '[ "$1" != /sys/module/nvidia/version ] || exec echo 570.86.15; exec /bin/cat "$@"',
}


@pytest.fixture
def gpu_hosts(tmp_path):
    """With no scheduler, and a file that names a driver for which they have to reboot."""
    with Site(tmp_path, WITHOUT_SCHEDULER) as site:
        drivers.serve(site, *GPU_HOSTS)
        site.deploy()
        for host in GPU_HOSTS:
            site.install_programs(host, **LOADED)
            site.sh(host, "touch /run/booted; mkdir -p /lib/modules/$(uname -r)/build")
        site.edit(('"570"', '"580"'))
        yield site


def rebooted(site):
    return [host for host in GPU_HOSTS if not site.sh(host, "ls /run/booted", code=None)]


def test_a_driver_that_does_not_load_reboots_one_host_and_not_all(gpu_hosts):
    assert gpu_hosts.apply("--yes", "--batch", "1")["code"] == 1
    assert rebooted(gpu_hosts) == ["gpu1"]


def test_a_host_whose_gpus_are_in_use_is_not_rebooted(gpu_hosts):
    for host in GPU_HOSTS:
        gpu_hosts.install_programs(host, nvidia__smi="case $1 in --query-compute*) echo 4711; esac")
    document = gpu_hosts.apply("--yes", "--wait", "5s")
    assert rebooted(gpu_hosts) == []
    assert "4711" in said(document["problems"])
