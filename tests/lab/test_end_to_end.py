"""inventories/lab.yaml, from bare hosts to a distributed job, and the checks that need its
environment.
"""

import json
import shlex

import pytest

from tests.lab.harness import Lab
from tests.support import (
    INTERNAL_NAME,
    INVENTORIES,
    ROOT,
    changes,
    checks,
    finding,
    hpcdeploy,
    needs_root,
)

pytestmark = needs_root

NODES = ["node1", "node2", "node3"]
JOB = """
import os

import torch
import torch.distributed as dist
from mpi4py import MPI

rank, size = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
dist.init_process_group("gloo", "tcp://node1:29500", rank=rank, world_size=size)
tensor = torch.full((100_000,), rank + 1.0)
dist.all_reduce(tensor)
total = MPI.COMM_WORLD.allreduce(10 * (MPI.COMM_WORLD.rank + 1))
facts = os.uname().nodename, os.getuid(), dist.get_world_size(), tensor.unique().tolist(), MPI.COMM_WORLD.size, total
os.write(1, (" ".join(map(str, facts)) + "\\n").encode())
dist.destroy_process_group()
"""


@pytest.fixture(
    scope="module", params=["debian-13", pytest.param("debian-12", marks=pytest.mark.slow)]
)
def lab(request, tmp_path_factory):
    system = request.param
    text = (INVENTORIES / "lab.yaml").read_text().replace("debian-13", system)
    with Lab(tmp_path_factory.mktemp("lab"), text) as lab:
        lab.slurm = {"debian-12": "22.05", "debian-13": "24.11"}[system]
        lab.before = lab.sh("node1", "dpkg-query -Wf '${Package}\\n'; ip route").split()
        lab.first_plan = hpcdeploy("plan", lab.file).stdout
        lab.applied = lab.json("apply")
        yield lab


def test_hosts_start_bare_and_with_no_route_out(lab):
    assert "openssh-server" in lab.before
    assert not {"munge", "lmod", "slurmd", "slurm-client", "chrony", "default"} & set(lab.before)


def test_apply_makes_every_change_and_every_check_passes(lab):
    assert {change["status"] for change in lab.applied["changes"]} == {"done"}
    assert {check["status"] for check in lab.applied["checks"]} == {"pass"}
    passed = checks(lab.applied, "pass")
    assert passed["scheduler.job"] == passed["mpi.allreduce"] == passed["host.memory"] == NODES
    assert passed["env.smoke"] == passed["net.mtu.path"] == passed["host.os"] == ["head1", *NODES]
    assert lab.slurm in lab.sh("head1", "sinfo --version")


def test_a_first_plan_fits_in_50_lines_and_a_second_apply_in_12(lab):
    done = hpcdeploy("apply", lab.file)
    # A busy machine adds lines that only say that it is still at work.
    again = [line for line in (done.stderr + done.stdout).splitlines() if " ... (" not in line]
    for lines, most in ((lab.first_plan.splitlines(), 50), (again, 12)):
        assert len(lines) <= most
        assert max(map(len, lines)) <= 80
        assert not INTERNAL_NAME.findall("\n".join(lines))


def test_a_user_runs_torch_and_mpi_all_reduces_on_three_nodes(lab):
    lab.as_ada("cat > job.py", input=JOB)
    output = lab.as_ada("module load torch && srun -N3 python job.py")
    results = sorted(line for line in output.splitlines() if line.startswith("node"))
    assert results == [f"{node} 2001 3 [6.0] 3 60" for node in NODES]


def test_submit_gives_the_jobs_exit_code_with_no_accounting_to_ask(lab):
    submit = "hpcdeploy submit --env torch --nodes 2 --wait -- sh -c"
    assert {"0/2", "1/2"} <= set(lab.as_ada(f"{submit} 'echo $RANK/$WORLD_SIZE'").split())
    lab.as_ada(f"{submit} 'exit 7'", code=7)


def test_a_rank_that_starts_late_does_not_hide_the_exit_code_of_one_that_fails_at_once(lab):
    # Not a task prolog: a rank that is stopped in one exits with 1 anyway.
    lab.as_ada(
        "echo '[ 0$SLURM_PROCID != 01 ] || { unset BASH_ENV; sleep 1; echo waited; }' > late"
    )
    submit = "BASH_ENV=$PWD/late hpcdeploy submit --env torch --nodes 2 --wait -- sh -c"
    assert "waited" in lab.as_ada(f"{submit} '[ $RANK = 0 ] || exec sleep 60; exit 7'", code=7)


def test_a_second_apply_changes_nothing(lab):
    started = "systemctl show -p MainPID munge slurmd slurmctld"
    before = lab.sh("head1", started), lab.sh("node1", started)
    assert lab.json("apply", "--no-validate")["changes"] == []
    assert (lab.sh("head1", started), lab.sh("node1", started)) == before
    lab.assert_in_step()


def test_unloading_the_module_restores_the_shell(lab):
    show = 'echo "$PATH|$CONDA_PREFIX|$PMIX_MCA_psec"'
    before, loaded, after = lab.as_ada(
        f"{show}; module load torch; {show}; module unload torch; {show}"
    ).splitlines()
    assert loaded.startswith("/opt/hpcdeploy/envs/torch/")
    assert after == before


def test_a_damaged_environment_is_pinned_on_its_host(lab):
    library = "cd /opt/hpcdeploy/envs/torch/current/lib"
    with lab.broken(
        "node2", f"{library}; mv libtorch_cpu.so away", f"{library}; mv away libtorch_cpu.so"
    ):
        document = lab.json("validate", "--only", "env", code=1)
    assert checks(document, "fail") == {"env.smoke": ["node2"], "env.unchanged": ["node2"]}
    assert "libtorch_cpu.so" in finding(document, "env.smoke")["message"]


@pytest.mark.slow
def test_ranks_that_each_form_a_world_of_their_own_fail_the_mpi_check(lab):
    # As when the launcher and the MPI do not speak the same PMI: no error, and every world has size
    # 1.
    lose_pmi = "for v in $(env | grep -oE '^(PMIX|SLURM)_[^=]*'); do unset $v; done"
    wrap = (
        'mv python real; printf \'#!/bin/sh\\n%s\\nexec "${0%%/*}/real" "$@"\\n\' "$1" > python; '
        "chmod +x python"
    )
    folder = "cd /opt/hpcdeploy/envs/torch/current/bin"
    try:
        for node in NODES:
            lab.sh(node, f'{folder}; set -- "$(cat)"; {wrap}', input=lose_pmi)
        document = lab.json("validate", "--only", "mpi", code=1)
    finally:
        for node in NODES:
            lab.sh(node, f"{folder}; mv real python")
    assert "with world size 1" in finding(document, "mpi.allreduce")["message"]


@pytest.mark.slow
def test_level_full_passes_strictly(lab):
    passed = checks(lab.json("validate", "--level", "full", "--strict"), "pass")
    assert (
        passed["mpi.collective"]
        == passed["host.openmp"]
        == passed["host.memory.bandwidth"]
        == NODES
    )


@pytest.mark.slow
def test_a_slowed_port_slows_the_collective_and_is_found(lab):
    slow = "tc qdisc add dev node1 root tbf rate 100mbit burst 64kb latency 50ms"
    with lab.broken("switch", slow, "tc qdisc del dev node1 root"):
        assert checks(lab.json("validate", "--only", "mpi.collective", code=1), "fail") == {
            "mpi.collective": ["node1"]
        }


@pytest.mark.slow
def test_a_frozen_rank_is_a_finding_on_its_host(lab):
    # It joins the others, and is stopped at its first all-reduce.
    freeze = """
import os, signal, sys
if "WORLD_SIZE" in os.environ:
    import torch.distributed
    torch.distributed.all_reduce = lambda *_: os.kill(os.getpid(), signal.SIGSTOP)
"""
    packages = "cd /opt/hpcdeploy/envs/torch/current/lib/python3.??/site-packages"
    with lab.broken(
        "node2",
        f"{packages}; echo {shlex.quote(freeze)} > sitecustomize.py",
        f"{packages}; rm sitecustomize.py",
    ):
        document = lab.json("validate", "--only", "mpi.collective", "--time-limit", "40s", code=1)
    assert checks(document, "fail") == {"mpi.collective": ["node2"]}
    assert "the rank on node2 is frozen" in finding(document, "mpi.collective")["message"]
    assert (
        lab.sh("node2", "pgrep -u ada python || true")
        == lab.sh("head1", "squeue -h -t RUNNING")
        == ""
    )


def test_the_gloo_and_gpu_programs_compute_correctly_on_a_cpu(lab):
    assert (
        checks(lab.json("validate", "--only", "mpi.collective", "--limit", "node[1-2]"), "pass")[
            "mpi.collective"
        ]
        == NODES[:2]
    )
    program = (ROOT / "hpcdeploy/agent/loads/gpu.py").read_text()
    faulty = (
        "import torch; good = torch.Tensor.cpu; torch.Tensor.cpu = lambda t: good(t).triu(-250)"
    )
    script = f"{program}\n{faulty}\nmain('cpu')\n"
    healthy, broken = map(
        json.loads, lab.as_ada("module load torch; python - cpu", input=script).splitlines()
    )
    assert (healthy["multiplies"], healthy["copies"], broken["multiplies"]) == (True, True, False)
    assert min(healthy[figure] for figure in ("compute", "memory", "transfer")) > 0


def test_a_deleted_module_is_written_again_without_a_new_install(lab):
    lab.sh("node3", "rm /opt/hpcdeploy/modulefiles/torch.lua")
    assert changes(lab.json("apply", "--no-validate")) == {
        "file:/opt/hpcdeploy/modulefiles/torch.lua": ["node3"]
    }


@pytest.mark.slow
def test_a_node_joins_by_a_restart_or_a_reconfigure_as_slurms_version_allows_and_a_job_goes_on(lab):
    with lab.job("-w", "node1") as job:
        with lab.edited(("node[1-3]", "node[1-2]")):
            lab.apply("--yes")
            assert list(lab.node_states()) == NODES[:2]
        with lab.edited(("12:00:00", "06:00:00")):
            (controller,) = (
                c for c in lab.apply()["changes"] if c["resource"] == "service:slurmctld"
            )
            assert controller["cost"] == {"22.05": "restart", "24.11": "live"}[lab.slurm]
            assert lab.as_ada("srun -w node3 sinfo -h -o %l") == "6:00:00"
        assert {change["cost"] for change in lab.apply()["changes"]} == {"live"}
        assert lab.as_ada("srun -w node3 sinfo -h -o %l") == "12:00:00"
        lab.finish(job)
    lab.assert_in_step()
