"""Whatever a slurm.conf holds, its import gives a valid file or an error with a place."""

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hpcdeploy.base.problems import BadInput
from hpcdeploy.importers.slurm import from_slurm
from tests.importing import rendered, written
from tests.unit.importers.test_slurm import SITE

_KEYS = """ClusterName SlurmctldHost ControlMachine BackupController BackupAddr NodeName PartitionName NodeSet Nodes
    Feature Gres CPUs Sockets Boards SocketsPerBoard CoresPerSocket RealMemory NodeAddr NodeHostname Port MaxTime
    Default SlurmctldPort StateSaveLocation SlurmUser DownNodes Name Type File Count SwitchName Switches 9 x"""
_WORDS = """DEFAULT ALL all g1 G1 g[1-3] head compute controller quick 0 1 -1 010 70000 1-2 0:0 99999999999999999999 YES
    null ~ gpu gpu:2 gpu:h100 gpu:a:1,gpu:2 gpu:no_consume:300 gpu:0 10.0.0.0 10.1.0.[1-2] ::1 fd00::2 a(b) a(::2) [ ]
    "" "a b" a\\#b a"b é {a} /dev/n[0-1] a,,b . - a:b 1e3"""
_VALUES = st.sampled_from(_WORDS.split()) | st.text(max_size=4)
_PAIRS = st.lists(
    st.builds("{}={}".format, st.sampled_from(_KEYS.split()), _VALUES), max_size=3
).map(" ".join)
_STARTS = st.sampled_from(
    ["", "NodeName=n1 ", "NodeName=n[2-3] ", "PartitionName=p Nodes=g1 ", "NodeName=DEFAULT "]
)
_LINES = st.lists(st.builds(str.__add__, _STARTS, _PAIRS), max_size=3)


@settings(
    derandomize=True, max_examples=300, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(st.lists(st.sampled_from(SITE.splitlines()), max_size=8), _LINES, _LINES)
def test_any_file_gives_one_that_lint_takes_or_a_located_error(tmp_path, known, made_up, beside):
    (tmp_path / "slurm.conf").write_text("\n".join([*known, *made_up]))
    for name in ("gres.conf", "topology.conf"):
        (tmp_path / name).write_text("\n".join(beside))
    try:
        site = from_slurm(tmp_path)
    except BadInput as refusal:
        problems = refusal.problems
        assert all(problem.line and problem.severity == "error" for problem in problems)
    else:
        problems, cluster = site.problems, written(site, tmp_path)
        assert cluster.hosts.keys() == site.nodes.keys()
        assert not cluster.controller or rendered(cluster)["slurm.conf"]
    assert all(problem.file and problem.remedy for problem in problems)


@settings(
    derandomize=True, max_examples=150, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(st.integers(0, len(SITE)), st.integers(0, 8), st.binary(max_size=3))
def test_any_damage_gives_a_file_or_a_located_error(tmp_path, start, length, noise):
    (tmp_path / "slurm.conf").write_bytes(
        SITE.encode()[:start] + noise + SITE.encode()[start + length :]
    )
    try:
        site = from_slurm(tmp_path)
    except BadInput as refusal:
        problems = refusal.problems
        assert all(problem.line and problem.remedy for problem in problems)
    else:
        assert written(site, tmp_path).hosts
