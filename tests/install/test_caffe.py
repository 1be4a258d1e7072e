"""The example image of Caffe. Its base is made here from Debian 11's packages."""

import shutil
from pathlib import Path

import pytest

from hpcdeploy.lab.image import debian_mirror
from tests.install.images import apptainer
from tests.support import hpcdeploy, needs_root, run

EXAMPLE = Path(__file__).parents[2] / "containers/caffe"


@pytest.mark.slow
@needs_root
def test_it_is_built_by_a_root_that_lacks_a_capability_and_trains(tmp_path):
    folder = shutil.copytree(EXAMPLE, tmp_path / "caffe")
    file = folder / "cluster.yaml"
    file.write_text(file.read_text().replace("docker://debian:11", "../base"))
    run("mmdebstrap", "--quiet", "--variant=apt", "bullseye", tmp_path / "base", *debian_mirror())
    run("sh", "-ec", "chown -hR 0:0 .; rm -rf dev/*", cwd=tmp_path / "base")
    as_in_ci = ("setpriv", "--bounding-set=-sys_resource")
    hpcdeploy("image", "build", file, "-o", tmp_path, prefix=as_in_ci)
    said = apptainer("exec", tmp_path / "caffe.sif", "python3", "/opt/caffe/train.py", cwd="/")
    assert "reaches an accuracy of" in said
