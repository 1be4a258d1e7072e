"""A new version of an environment takes only what changed, and nodes can keep a copy of it."""

import pytest

from tests.lab.harness import Lab
from tests.support import hpcdeploy, needs_root

pytestmark = [needs_root, pytest.mark.slow]

FILE = """\
version: 1
name: versions
os: debian-12
connection: lab
networks: {cluster: {subnet: 10.77.0.0/24}}
nodes:
  head: {hosts: head1, roles: [controller, login], addresses: {cluster: 10.77.0.1}}
  compute: {hosts: node1, addresses: {cluster: 10.77.0.11}}
storage: {apps: {kind: external, path: /apps}}
software: {prefix: /apps/hpcdeploy}
environments:
  e: {packages: [python=3.12, pip, colorlog=6.9, six, bzip2], pip: [tabulate==0.8.10, cowsay==6.1], cuda: none}
"""
CURRENT = "/apps/hpcdeploy/envs/e/current"
# Installers note their own paths and times in what is left out.
LISTING = f"""cd {CURRENT}/; find . ! -name __pycache__ ! -name '*.pyc' -printf '%p %y %m %l\\n' | sort
find . -type f ! -name '*.pyc' ! -name RECORD ! -name direct_url.json ! -name packages.json \\
  ! -path './conda-meta/*' -exec md5sum {{}} + | sort"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("versions"), FILE) as lab:
        lab.apply()
        yield lab


def change(lab, *replacements):
    text = lab.file.read_text()
    for old, new in replacements:
        text = text.replace(old, new)
    lab.file.write_text(text)
    hpcdeploy("lock", lab.file)
    lab.apply("--yes")


def links(lab, path):
    return int(lab.sh("head1", f"stat -Lc %h {CURRENT}/{path}"))


def test_a_version_made_from_the_last_equals_one_made_from_nothing(lab):
    first = lab.sh("head1", f"readlink -f {CURRENT}")
    before = lab.sh("head1", LISTING)
    received = "cat /sys/class/net/eth0/statistics/rx_bytes"
    start = int(lab.sh("head1", received))
    change(lab, ("colorlog=6.9, six", "colorlog=6.10"), ("0.8.10", "0.9.0"))
    assert int(lab.sh("head1", received)) - start < 15e6
    assert links(lab, "lib/python3.12/os.py") == 2
    assert lab.sh("head1", LISTING.replace(CURRENT, first)) == before
    reused = lab.sh("head1", LISTING)

    lab.sh(
        "head1", f"echo '# edited' >> {first}/lib/python3.12/os.py; rm -r $(readlink -f {CURRENT})"
    )
    lab.apply("--yes")
    assert links(lab, "lib/python3.12/os.py") == 1
    assert reused.splitlines() == lab.sh("head1", LISTING).splitlines()


def test_a_node_runs_its_own_copy_of_the_current_version_until_that_is_taken_back(lab):
    sources = "findmnt -rno TARGET,FSROOT | grep '^/apps/' || true"
    lab.sh("node1", "mkdir -pm 1777 /scratch; install -d -o nobody /scratch/hpcdeploy-e")
    lab.file.write_text(
        lab.file.read_text().replace("cuda: none", "cuda: none, local_copy: /scratch")
    )
    assert "File exists" in str(lab.apply(code=1)["problems"])
    lab.sh("node1", "rmdir /scratch/hpcdeploy-e")
    change(lab, ("colorlog=6.10", "colorlog=6.10, six"))
    change(lab, ("colorlog=6.10, six", "colorlog=6.9"))
    lab.restart("node1")
    lab.wait_until("node1", "systemctl is-active -q hpcdeploy-copy-e")
    lab.assert_in_step()
    version = lab.sh("node1", f"readlink {CURRENT}")
    assert lab.sh("node1", sources).endswith(f"/scratch/hpcdeploy-e/{version}")
    assert lab.sh("node1", "ls /scratch/hpcdeploy-e") == version
    assert "moo" in lab.sh("node1", ". /apps/hpcdeploy/activate/e; cowsay -t moo")

    change(lab, (", local_copy: /scratch", ""))
    assert lab.sh("node1", f"{sources}; ls /scratch") == ""
