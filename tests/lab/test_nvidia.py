"""The driver's packages on hosts that have no GPU: Debian's real ones, and stand-ins for NVIDIA's
repository.
"""

import pytest

from tests.lab import drivers
from tests.lab.harness import Lab
from tests.support import changes, finding, needs_root, problem

pytestmark = [needs_root, pytest.mark.slow]

FILE = """\
version: 1
name: drivers
os: debian-12
connection: lab
manage: [nvidia]
nodes:
  gpu: {hosts: gpu1, gpus: {model: h100-sxm, count: 8}}
nvidia: {driver: "580", repository: "file:/srv/nvidia"}
"""
FAMILY = ["libnvidia-ml1", "nvidia-driver-cuda", "nvidia-kernel-open-dkms", "nvidia-fabricmanager"]


@pytest.fixture
def lab(tmp_path):
    with Lab(tmp_path, FILE) as lab:
        drivers.serve(lab, "gpu1")
        yield lab


def test_debians_driver_is_installed_built_and_held_and_validate_names_the_missing_gpu(tmp_path):
    text = FILE.replace("h100-sxm", "a10").replace('"580", repository: "file:/srv/nvidia"', '"535"')
    with Lab(tmp_path, text) as lab:
        assert changes(lab.apply(), status="done")["command:NVIDIA driver"] == ["gpu1"]
        installed = drivers.family(lab, "gpu1")
        assert {
            installed[name][:7] for name in ("nvidia-open-kernel-dkms", "nvidia-smi", "libcuda1")
        } == {"hi 535."}
        assert "installed" in lab.sh("gpu1", "dkms status nvidia-current-open")
        lab.assert_in_step()
        document = lab.json("validate", "--only", "gpu", code=1)
    version = installed["nvidia-smi"].split()[1].partition("-")[0]
    assert (
        finding(document, "gpu.driver")["message"]
        == f"Driver {version} is installed, but no NVIDIA GPU is on the PCI bus."
    )
    assert finding(document, "gpu.count")["message"].startswith("No GPU is visible, 8 declared")


def test_the_family_has_one_version_that_no_upgrade_moves_and_changes_as_one(lab):
    """Reports 6 and 7."""
    lab.apply()
    assert drivers.family(lab, "gpu1") == dict.fromkeys(FAMILY, "hi 580.95.05-1")
    lab.sh("gpu1", "apt-get dist-upgrade -qy")
    assert drivers.family(lab, "gpu1") == dict.fromkeys(FAMILY, "hi 580.95.05-1")
    lab.assert_in_step()

    lab.install("gpu1", "libnvidia-encode1")
    assert [change["diff"] for change in lab.apply()["changes"]] == ["hold the driver's packages"]
    steps = {"580.65.06": "580.65.06", "570": "570.86.15", "590": "590.48.01"}
    for declared, version in steps.items():
        with lab.edited(('"580"', f'"{declared}"')):
            lab.apply()
            names = [
                name + "-570" * (declared == "570" and "fabric" in name)
                for name in (*FAMILY, "libnvidia-encode1")
            ]
            assert drivers.family(lab, "gpu1") == dict.fromkeys(names, f"hi {version}-1")
            lab.assert_in_step()
    lab.json("rollback", "--yes", "--no-validate")
    assert set(drivers.family(lab, "gpu1").values()) == {"hi 570.86.15-1"}


def test_a_driver_that_cannot_be_had_leaves_the_old_one_whole_and_held(lab):
    lab.apply()
    with lab.edited(('"580"', '"595"')):
        assert "595" in problem(lab.apply(code=1), "failed")["message"]
    assert drivers.family(lab, "gpu1") == dict.fromkeys(FAMILY, "hi 580.95.05-1")


def test_a_driver_that_was_there_first_is_replaced_only_with_adopt(lab):
    lab.sh("gpu1", "dpkg -i /srv/nvidia/debian12/x86_64/nvidia-kernel-dkms_570*")
    assert "in place of driver 570.86.15" in problem(lab.apply("--yes", code=2), "adopt")["message"]
    with lab.broken("gpu1", "touch /usr/bin/nvidia-uninstall", "rm /usr/bin/nvidia-uninstall"):
        assert ".run file" in problem(lab.apply("--adopt", "nvidia", code=2), "conflict")["message"]
    assert drivers.family(lab, "gpu1") == {"nvidia-kernel-dkms": "ii 570.86.15-1"}
    lab.apply("--adopt", "nvidia")
    assert drivers.family(lab, "gpu1") == dict.fromkeys(FAMILY, "hi 580.95.05-1")
