from hpcdeploy.checks.engine.registry import all_checks
from hpcdeploy.checks.engine.run import run_checks
from tests.unit.checks.test_host_checks import replayed


def test_what_finds_a_host_unfit_runs_before_any_job_starts_there():
    order = list(all_checks())
    gates = [order.index(name) for name in ("storage.mounted", "scheduler.munge", "scheduler.job")]
    loads = [order.index(name) for name in ("host.openmp", "mpi.allreduce", "gpu.throttle.load")]
    assert gates == sorted(gates)
    assert gates[-1] < min(loads)


def test_what_another_release_saved_of_its_own_checks_is_kept_and_skipped(load):
    cluster = load("nodes: {g: {hosts: g1}}")
    evidence = replayed(cluster, {"gpu.future": [1]}).evidence
    evidence.record.only = ["gpu.future", "host.os"]
    _, results = run_checks(cluster, list(cluster.hosts.values()), evidence, print)
    assert [(result.id, result.status) for result in results[1:]] == [
        ("host.os", "pass"),
        ("gpu.future", "skip"),
    ]
    assert "no such check" in results[-1].message
    assert evidence.record.pieces["gpu.future"] == [1]
