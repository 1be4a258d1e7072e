"""Pyxis and Enroot exist only as source, so their packages come from outside the project.

PYXIS_PACKAGES names a folder with two flat repositories for Debian 13, `24.11` and `26.05`. Each
has enroot, enroot+caps, all that they need, and nvslurm-plugin-pyxis built against that Slurm, with
a later version in the second. The tests run in order.
"""

import os
import shutil

import pytest

from hpcdeploy.schedulers.slurm.pyxis import TEST_IMAGE
from hpcdeploy.spec import loader
from hpcdeploy.spec.lab import lab_folder
from tests.lab.harness import Lab
from tests.support import checks, finding, needs_root, problem

pytestmark = [
    needs_root,
    pytest.mark.slow,
    pytest.mark.skipif("PYXIS_PACKAGES" not in os.environ, reason="PYXIS_PACKAGES is not set"),
]

FILE = """\
version: 1
name: pyxis
os: debian-13
connection: lab
networks: {cluster: {subnet: 10.77.0.0/24}}
nodes:
  head: {hosts: head1, roles: [controller, login], addresses: {cluster: 10.77.0.1}}
  compute: {hosts: "node[1-2]", addresses: {cluster: 10.77.0.10 + n}, cpus: 2, scratch: /scratch}
storage:
  home: {kind: external, path: /home}
  apps: {kind: external, path: /apps}
packages:
  repositories:
    pyxis: {url: "file:///apps/24.11", signed: false}
users:
  ada: {uid: 2001}
scheduler:
  containers: pyxis
  partitions:
    batch: {default: true}
"""
LATER_PYXIS = ("apps/24.11", "apps/26.05")
LATER_SLURM = ("containers: pyxis", 'containers: pyxis\n  version: "26.05"')
NODES = ["node1", "node2"]


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("pyxis"), FILE) as lab:
        apps = lab_folder(loader.load(lab.file)[0]) / "storage/apps"
        shutil.copytree(os.environ["PYXIS_PACKAGES"], apps, dirs_exist_ok=True)
        yield lab


def check(lab, code=0):
    return lab.json("validate", "--only", "scheduler.container", code=code)


def test_a_pyxis_for_another_slurm_is_refused(lab):
    with lab.edited(LATER_PYXIS):
        assert (
            "for Slurm 26.05, not 24.11"
            in problem(lab.json("plan", code=2), "other-slurm")["message"]
        )


def test_a_users_job_runs_in_containers_that_go_with_it(lab):
    assert checks(lab.json("apply"), "pass")["scheduler.container"] == NODES
    lab.assert_in_step()
    task = "echo $RANK $WORLD_SIZE $MASTER_ADDR; echo >/is-writable; echo >$TMPDIR/left"
    said = lab.as_ada(f"srun -N2 --container-image={TEST_IMAGE} /bin/sh -ec '{task}' | sort")
    assert said.splitlines() == ["0 2 node1", "1 2 node1"]
    lab.wait_until("node1", '[ "$(ls -A /scratch/jobs)" = pyxis ]')
    lab.as_ada("test ! -e .local/share/enroot")


def test_the_check_names_the_node_where_no_container_starts(lab):
    program = "/usr/bin/enroot-nsenter"
    with lab.broken("node2", f"chmod -x {program}", f"chmod +x {program}"):
        document = check(lab, code=1)
    assert checks(document, "pass")["scheduler.container"] == ["node1"]
    assert finding(document, "scheduler.container")["hosts"] == ["node2"]


def test_an_upgrade_of_slurm_takes_pyxis_along(lab):
    with lab.edited(LATER_SLURM):
        assert "pyxis, built for" in problem(lab.json("plan", code=2), "no-package")["message"]
    with lab.edited(LATER_SLURM, LATER_PYXIS):
        lab.apply("--yes")
        assert "26.05" in lab.sh("node1", "slurmd -V")
        assert checks(check(lab), "pass")["scheduler.container"] == NODES
        lab.assert_in_step()
