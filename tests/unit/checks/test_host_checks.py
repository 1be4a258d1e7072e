"""The judges of hosts, storage and the scheduler, each shown the faults that it exists for."""

import json
from dataclasses import asdict

import pytest

from hpcdeploy.agent.health import smi
from hpcdeploy.agent.probe.system import Machine
from hpcdeploy.agent.schedulers import slurm
from hpcdeploy.checks.engine.launch import Launched, Rank
from hpcdeploy.checks.engine.registry import all_checks
from hpcdeploy.checks.engine.survey import Survey
from hpcdeploy.checks.store.evidence import Evidence, StoredEvidence
from hpcdeploy.checks.suites import host_loads, hosts, mpi, scheduler, storage
from hpcdeploy.checks.suites.nodes import judge_node
from hpcdeploy.schedulers.slurm import checks as slurm_checks
from hpcdeploy.schedulers.slurm import munge_check
from tests.standins import printed, smi_xml

GIB = 2**30
MACHINE = Machine("debian", "12", "x86_64", 96, 435161 * 2**20, "root", "root", True)


def by_host(results):
    return {host: result.status for result in results for host in result.hosts}


def node(state="idle", mib=400000, cpus=96, gres="(null)"):
    return slurm.read_nodes(f"n1|a|{state}|{mib}|{cpus}|{gres}|none\n")["n1"]


def replayed(cluster, pieces):
    """A survey of saved evidence, which reaches no host."""
    pieces = {"host": {name: {"value": asdict(MACHINE)} for name in cluster.hosts}, **pieces}
    record = StoredEvidence(
        format=1, cluster=cluster.name, level="quick", only=[], user=None, hosts=[], pieces=pieces
    )
    return Survey(
        cluster, list(cluster.hosts.values()), Evidence(record, saved_in=cluster.document.path)
    )


def said(text):
    return {"value": asdict(printed(text))}


def job(*records):
    return Launched(("a", "b"), [Rank("a", [json.dumps(record)], end="0") for record in records])


def test_less_hardware_than_declared_fails_and_the_kernels_share_does_not():
    assert [hosts.judge_cpus(64, found).status for found in (32, 64, 128)] == [
        "fail",
        "pass",
        "pass",
    ]
    assert [hosts.judge_memory(512 * GIB, found * GIB).status for found in (480, 503)] == [
        "fail",
        "pass",
    ]


def test_skew_is_judged_against_the_other_hosts_and_a_slow_connection_is_none():
    # This machine is 100 s behind, which is not the hosts' fault.
    offsets = {
        "a": (100, 100.2),
        "b": (99.9, 100.1),
        "slow": (80, 120),
        "ahead": (105, 105.2),
        "far": (-300, -299),
    }
    assert by_host(hosts.judge_clocks(offsets)) == {
        "a": "pass",
        "b": "pass",
        "slow": "pass",
        "ahead": "warn",
        "far": "fail",
    }
    assert by_host(hosts.judge_clocks({"a": (0, 0.1), "b": (400, 400.1)})) == {
        "a": "pass",
        "b": "fail",
    }


@pytest.mark.parametrize(
    ("cpus", "cores", "speedup", "status"),
    [(96, 48, 30, "pass"), (48, 48, 30, "pass"), (2, 1, 1, "warn"), (96, 48, 3, "warn")],
)
def test_openmp(cpus, cores, speedup, status):
    assert (
        host_loads.judge_openmp(96, job({"cpus": cpus, "cores": cores, "speedup": speedup})).status
        == status
    )


def test_only_a_mount_that_hangs_keeps_jobs_off_its_host_whatever_its_name(load):
    cluster = load("nodes: {g: {hosts: 'n[1-2]'}}\nstorage: {z: {kind: external, path: /zhangs}}")
    survey = replayed(
        cluster, {"storage.mounted z": {"n1": said("/zhangs\n"), "n2": {"error": "no answer"}}}
    )
    assert by_host(all_checks()["storage.mounted"].run(survey)) == {"n1": "pass", "n2": "fail"}
    assert survey.unfit == {"n2": "/zhangs hangs"}


@pytest.mark.parametrize(
    ("place", "error", "elsewhere", "status"),
    [
        ("/data", "mkdir: x: Permission denied", False, None),
        ("/data", "mkdir: x: Permission denied", True, "fail"),
        ("/data/ada", "mkdir: x: Permission denied", False, "fail"),
        ("/data", "mkdir: x: Read-only file system", False, "fail"),
    ],
)
def test_a_user_without_a_folder_is_no_fault_of_the_storage(place, error, elsewhere, status):
    result = storage.judge_writable("/data", storage.Attempt("ada", place, error), elsewhere, False)
    assert (result and result.status) == status


def test_storage_that_no_two_hosts_share_blames_neither():
    (result,) = storage.judge_shared("/data", {"a": "a", "b": "b"})
    assert (result.status, result.pinned) == ("fail", False)


@pytest.mark.parametrize(
    ("state", "status"),
    [
        ("idle", "pass"),
        ("mixed-", "pass"),
        ("idle*", "fail"),
        ("inval", "fail"),
        ("down", "fail"),
        ("drained", "warn"),
        ("drained$", "warn"),
    ],
)
def test_node_states(state, status):
    assert judge_node(node(state), slurm.Slurm()).status == status


@pytest.mark.parametrize(
    ("gres", "count"),
    [
        ("(null)", 0),
        ("gpu:8", 8),
        ("gpu:rtx8000:8(S:0-1)", 8),
        ("gpu:1g.5gb:3(S:0,1),gpu:3g.20gb:1,shard:9", 4),
        ("gpu:4090:2", 2),
    ],
)
def test_gres(gres, count):
    assert node(gres=gres).gpus == count


@pytest.mark.parametrize(
    ("configured", "status"),
    [({}, "pass"), ({"mib": 443596}, "fail"), ({"mib": 435161}, "warn"), ({"cpus": 192}, "fail")],
)
def test_slurm_must_not_expect_more_than_the_host_has(configured, status):
    assert slurm_checks.judge_resources(node(**configured), MACHINE, None).status == status


def test_slurm_must_expect_as_many_mig_instances_as_there_are():
    three = smi.read_state(printed(smi_xml(1, mig="Enabled", instances="<mig_device/>" * 3)))
    statuses = [
        slurm_checks.judge_resources(node(gres=f"gpu:1g.5gb:{n}"), MACHINE, three).status
        for n in (4, 3, 2)
    ]
    assert statuses == ["fail", "pass", "warn"]


def test_a_job_must_run_as_the_user_and_its_own_limits_count():
    ran = scheduler.read_inside("ran n1 ada unlimited 9000000 4096\nran n2 root 8192 16384 4096\n")
    results = scheduler.judge_jobs("p", scheduler.Jobs("ada", ran, {}, {}), slurm.Slurm())
    assert [result.status for result in results.values()] == ["pass", "fail"]
    assert [scheduler.judge_shm(inside).status for inside in ran.values()] == ["pass", "warn"]
    assert [scheduler.judge_memlock(inside, MACHINE).status for inside in ran.values()] == [
        "pass",
        "fail",
    ]


def test_a_credential_that_no_one_accepts_is_pinned_on_its_maker():
    refused = "unmunge: Error: Invalid credential"
    results = munge_check.judge_exchange(
        munge_check.Exchange("head", {"head": "", "a": refused, "b": refused})
    )
    assert {host: result.status for host, result in results.items()} == {
        "head": "fail",
        "a": "skip",
        "b": "skip",
    }


@pytest.mark.parametrize(
    ("ranks", "note"),
    [
        ([(1, 2, 3), (0, 2, 3)], ""),
        ([(0, 1, 1), (0, 1, 1)], "2 of 2 ranks answered, with world size 1"),
        ([(0, 2, 3)], "1 of 2 ranks answered, with world size 2"),
        ([(1, 2, 4), (0, 2, 3)], "the sum is 4, not 3"),
    ],
)
def test_an_all_reduce_needs_every_rank_the_world_size_and_the_sum(ranks, note):
    trial = mpi.read_sums(job(*({"rank": r, "world": w, "sums": [3, s]} for r, w, s in ranks)), 2)
    assert (trial.note, bool(trial.value)) == (note, not note)
