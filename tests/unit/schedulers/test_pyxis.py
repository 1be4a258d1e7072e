import pytest

from hpcdeploy.components import desired_state
from tests.support import hpcdeploy_json, problem

FILE = """\
os: rocky-9
nodes:
  head: {hosts: head1, roles: [controller, login]}
  gpu: {hosts: gpu1, cpus: 8, scratch: /nvme, gpus: {model: h100-sxm, count: 8}}
scheduler: {containers: pyxis}
"""


def test_a_node_with_gpus_gets_nvidias_tools_and_a_login_host_no_scratch(load):
    cluster = load(FILE)
    parts = desired_state(cluster, {}, cluster.hosts.values())
    got = {(p.host, r.name): r for p in parts if p.component == "pyxis" for r in p.resources}
    assert {host for host, name in got if name == "libnvidia-container-tools"} == {"gpu1"}
    line = b"required /usr/lib64/slurm/spank_pyxis.so"
    file = "/etc/slurm/plugstack.conf.d/pyxis.conf"
    assert got["head1", file].content.endswith(line + b"\n")
    assert got["gpu1", file].content.endswith(line + b" runtime_path=/nvme/jobs/pyxis\n")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("scratch: /nvme, ", "", "this group has none"),
        ("pyxis}", "pyxis, kind: gridengine}", "cannot be given Pyxis"),
        ("pyxis}", "pyxis, settings: {PlugStackConfig: /a}}", "would not load Pyxis"),
        ("pyxis}", "pyxis, files: [plugstack.conf]}", "leave the line of Pyxis"),
    ],
)
def test_lint_finds_what_would_keep_pyxis_from_working(write, old, new, words):
    file = write(FILE.replace(old, new).replace("rocky-9", "debian-13"))
    file.with_name("plugstack.conf").write_text("required /lib/spank_pyxis.so\n")
    assert words in problem(hpcdeploy_json("lint", file, code=2), "conflict")["message"]
