"""An image that `apply` builds and places, used by an ordinary user on lab hosts."""

import pytest

from tests import containers
from tests.lab.harness import SMALL, Lab
from tests.support import changes, checks, needs_root

pytestmark = [needs_root, pytest.mark.slow]

FILE = SMALL.replace("tools: {packages: [bzip2]}", "mpi: {packages: [mpi4py, openmpi]}") + (
    "manage: [base, network, users, scheduler, images]\n"
    "variables: {SITE: small}\n"
    "images: {build: {mpi: {environment: mpi, base: base}}}\n"
)
JOB = """
import os
from mpi4py import MPI

world = MPI.COMM_WORLD
facts = os.uname().nodename, os.getuid(), world.size, world.allreduce(world.rank + 1), os.environ["SITE"]
os.write(1, (" ".join(map(str, facts)) + "\\n").encode())
"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    containers.make_base(folder / "base")
    with Lab(folder, FILE) as lab:
        lab.applied = lab.json("apply", "--no-validate")
        yield lab


def test_a_shared_prefix_gets_apptainer_and_the_image_once(lab):
    done = changes(lab.applied, status="done")
    assert (
        done["command:place image mpi"] == done["command:install apptainer for x86_64"] == ["head1"]
    )
    assert lab.as_ada("grep -c /apps/hpcdeploy/images/mpi/ /etc/hpcdeploy/site.json") == "1"
    lab.assert_in_step()


def test_mpi_across_hosts_through_the_image_has_the_right_world_size(lab):
    """Pitfall report 7."""
    lab.as_ada("cat > job.py", input=JOB)
    output = lab.as_ada(
        'module load image/mpi && srun -N3 --mpi=pmix apptainer exec "$HPCDEPLOY_IMAGE" '
        "python job.py"
    )
    assert sorted(output.splitlines()) == [f"node{n} 2001 3 6 small" for n in (1, 2, 3)]


def test_shared_storage_is_bound_into_the_image(lab):
    assert (
        lab.as_ada('module load image/mpi && apptainer exec "$HPCDEPLOY_IMAGE" ls /apps')
        == "hpcdeploy"
    )


def test_an_image_sees_its_hosts_interfaces_for_nccl(lab):
    said = lab.as_ada(
        'module load image/mpi && srun apptainer exec "$HPCDEPLOY_IMAGE" cat /etc/nccl.conf'
    )
    assert "NCCL_SOCKET_IFNAME==eth0" in said


def test_validate_runs_the_image_as_a_user_and_names_the_host_where_it_cannot_start(lab):
    with lab.broken("node2", "chmod 600 /dev/fuse", "chmod 666 /dev/fuse"):
        document = lab.json("validate", "--only", "env.image", code=1)
    assert checks(document, "pass")["env.image"] == ["head1", "node1", "node3"]
    (failed,) = [check for check in document["checks"] if check["status"] == "fail"]
    assert (failed["hosts"], failed["remedy"]) == (
        ["node2"],
        "Load the fuse module, and let users open /dev/fuse.",
    )
