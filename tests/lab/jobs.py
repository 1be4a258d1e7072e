"""What has to hold of jobs under every scheduler, and under none."""

import json
import os
import random
import re
import shlex

import pytest

from tests.support import problem

NODES = ["node1", "node2", "node3"]
FILE = """\
version: 1
name: jobs
os: debian-12
connection: lab
networks: {cluster: {subnet: 10.77.0.0/24}}
nodes:
  head: {hosts: head1, roles: [controller, login], addresses: {cluster: 10.77.0.1}}
  compute:
    hosts: node[1-3]
    addresses: {cluster: 10.77.0.10 + n}
    cpus: 2
    memory: 4GiB
    gpus: {model: h100-sxm, count: 2}
    variables: {OF_GROUP: compute}
storage:
  home: {kind: external, path: /home}
  apps: {kind: external, path: /apps}
software: {prefix: /apps/hpcdeploy}
users: {ada: {uid: 2001}}
variables: {OF_SITE: "a 'b' $c"}
environments:
  torch: {recipe: pytorch, cuda: none, packages: [optuna]}
  tf: {recipe: tensorflow, cuda: none}
  mpich: {packages: [mpi4py, mpich], cuda: none}
images: {build: {torch: {environment: torch, base: base}}}
"""
PARTITIONS = "partitions: {batch: {default: true}, short: {nodes: [node1], max_time: 30m}}"
EXAMPLES = "/apps/hpcdeploy/examples"
AWKWARD = [
    "two words",
    "it's",
    '"$HOME" `id` \\',
    "",
    "*",
    "a\n#$ -q nowhere\r\n#SBATCH -p nowhere",
    "é\x01",
    "--",
    ":",
]
SHOW = """
import json, os, sys
facts = {"host": os.uname().nodename, "arguments": sys.argv[1:], "cpus": sorted(os.sched_getaffinity(0)), **os.environ}
with open(f"rank{os.environ['RANK']}.json", "w") as file:
    json.dump(facts, file)
"""
MPI_SUM = """
import os
from mpi4py import MPI
world = MPI.COMM_WORLD
assert (world.rank, world.size) == (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
hosts, total = world.gather(os.uname().nodename), world.allreduce(world.rank + 1)
world.rank or print("sum", total, "on", len(set(hosts)), os.environ["MINE"])
"""
# The fifth trial and later ones hang until they are let go.
TRIAL = """
echo "$1 $2 $(hostname)" >> started
while [ "$1" -gt 4 ] && [ ! -e go ]; do sleep 0.2; done
awk -v x="$2" 'BEGIN { print "loss=9"; print "val_loss: 7 loss:", (x - 1) ^ 2 }'
echo "$1" >> ended
"""
SWEEP = (
    "sweep --env torch --trials 12 --parallel 3 --param x=float:-4:4 --json -- sh "
    "trial.sh {trial} {x}"
)


class Ada:
    """In a folder of her own for each test."""

    def __init__(self, lab, name):
        self.lab, self.folder = lab, re.sub(r"\W", "", name)[-60:]
        lab.as_ada(f"rm -rf {self.folder}; mkdir {self.folder}")

    def sh(self, script, **options):
        return self.lab.as_ada(f"cd {self.folder} && {{ {script}\n}}", **options)

    def submit(self, flags, *command, code=0, before=""):
        document = json.loads(
            self.sh(f"{before} hpcdeploy submit --json {flags} -- {shlex.join(command)}", code=None)
        )
        log = self.sh(f"cat {document['log']}", code=None) if document["log"] else ""
        assert (document.get("exit_code", 0), document["ok"]) == (code, not code), (
            f"{document}\n{log}"
        )
        return document["job_id"], log

    def until(self, condition):
        self.lab.wait_until("head1", f"cd /home/ada/{self.folder}; {condition}")

    def ranks(self):
        return [json.loads(line) for line in self.sh("awk 1 rank*.json").splitlines()]


def results(log):
    return [json.loads(line) for line in log.splitlines() if line.startswith('{"')]


def assert_trained(log, ranks):
    assert [(row["form"], row["ranks"]) for row in results(log)] == [
        (form, ranks) for form in ("data", "fsdp", "model", "hybrid")
    ]
    assert all(row["deviation"] <= 1e-4 and row["loss"] < row["first"] / 10 for row in results(log))


class Common:
    kind: str

    @pytest.fixture(scope="class")
    @classmethod
    def lab(cls, hosts):
        cls.prepare(hosts)
        for node in NODES:
            hosts.sh(node, "systemctl stop gridengine-exec pbs", code=None)
        hosts.file.write_text(
            f"{FILE}scheduler: {{kind: {cls.kind}, {PARTITIONS * (cls.kind != 'none')}}}\n"
        )
        hosts.up()
        hosts.apply("--yes")
        hosts.assert_in_step()
        return hosts

    @classmethod
    def prepare(cls, lab):
        pass

    @pytest.fixture
    def ada(self, lab, request):
        return Ada(lab, request.node.name + self.kind)

    def test_every_parallel_form_trains_across_hosts_as_one_process_does(self, ada):
        _, log = ada.submit(
            "--env torch --nodes 2 --gpus 2 --wait", "python", f"{EXAMPLES}/torch_parallel.py"
        )
        assert_trained(log, 4)

    def test_keras_trains_across_hosts(self, ada):
        _, log = ada.submit("--env tf --nodes 2 --wait", "python", f"{EXAMPLES}/keras_cnn.py")
        assert [(row["ranks"], row["accuracy"] > 0.95) for row in results(log)] == [(2, True)]

    def test_each_rank_gets_its_place_the_variables_and_the_arguments_as_typed(self, ada):
        mine = "MINE='x \"y' GLOO_SOCKET_IFNAME=own"
        ada.submit(
            "--env torch --nodes 3 --gpus 2 --time 5m --wait",
            "python",
            "-c",
            SHOW,
            *AWKWARD,
            before=mine,
        )
        ranks = ada.ranks()
        assert [(int(r["RANK"]), int(r["LOCAL_RANK"])) for r in ranks] == [
            (n, n % 2) for n in range(6)
        ]
        assert (
            sorted(rank["host"] for rank in ranks[::2])
            == sorted(rank["host"] for rank in ranks[1::2])
            == NODES
        )
        expected = {
            "arguments": AWKWARD,
            "WORLD_SIZE": "6",
            "OMP_NUM_THREADS": "1",
            "CUDA_VISIBLE_DEVICES": "0,1",
        }
        expected |= {
            "MASTER_ADDR": ranks[0]["host"],
            "MASTER_PORT": ranks[0]["MASTER_PORT"],
            "MINE": 'x "y',
        }
        expected |= {"NCCL_SOCKET_IFNAME": "=eth0", "GLOO_SOCKET_IFNAME": "own"}
        expected |= {"OF_SITE": "a 'b' $c", "OF_GROUP": "compute"}
        assert [{key: rank.get(key) for key in expected} for rank in ranks] == [expected] * 6
        assert {rank["OMPI_MCA_btl_tcp_if_include"] for rank in ranks} <= {"eth0", "10.77.0.0/24"}
        # The lab's Slurm has no task plugin.
        if self.kind != "slurm" and len(os.sched_getaffinity(0)) > 1:
            assert len(ranks[0]["cpus"]) == len(ranks[1]["cpus"]) == 1
            assert ranks[0]["cpus"] != ranks[1]["cpus"]

    def test_any_variable_reaches_every_host_as_it_is(self, ada):
        values = [
            *AWKWARD,
            "a,b\\,c=d",
            "ends\\",
            "back\\new",
            random.Random(0).randbytes(12_000).hex(),
        ]
        mine = {f"MINE{number}": value for number, value in enumerate(values)}
        before = shlex.join(["env", *(f"{name}={value}" for name, value in mine.items())])
        ada.submit("--env torch --nodes 2 --wait", "python", "-c", SHOW, before=before)
        assert [{name: rank.get(name) for name in mine} for rank in ada.ranks()] == [mine] * 2

    def test_one_failed_rank_ends_the_others_and_gives_the_job_its_exit_code(self, ada, lab):
        script = (
            "touch $RANK; [ $RANK = 3 ] || exec sleep 4321; until ls 0 1 2; do sleep 0.1; "
            "done; exit 3"
        )
        ada.submit("--env torch --nodes 2 --gpus 2 --wait", "sh", "-c", script, code=3)
        for node in NODES:
            lab.wait_until(node, "! pgrep -fx 'sleep 4321' >/dev/null")
        assert (
            ada.sh(
                "hpcdeploy submit --env torch --wait -- sh -c 'echo said; exit 99'", code=99
            ).count("said")
            == 1
        )

    def test_two_jobs_on_one_host_get_different_gpus_and_can_be_cancelled(self, ada, lab):
        script = 'echo "$(hostname) $CUDA_VISIBLE_DEVICES" >> given; exec sleep 4321'
        jobs = [
            ada.submit("--env torch --gpus 1 --hosts node2", "sh", "-c", script)[0]
            for _ in range(2)
        ]
        ada.until('[ "$(wc -l < given)" = 2 ]')
        assert sorted(ada.sh("cat given").splitlines()) == ["node2 0", "node2 1"]
        for job in jobs:
            assert json.loads(ada.sh(f"hpcdeploy job status {job} --json"))["state"] == "running"
            assert "ended" in ada.sh(f"hpcdeploy job cancel {job}")
        lab.wait_until("node2", "! pgrep -fx 'sleep 4321' >/dev/null")

    @pytest.mark.parametrize("environment", ["torch", "mpich"])
    def test_mpi_has_one_world_across_hosts(self, ada, environment):
        flags = f"--env {environment} --nodes 2 --gpus 2 --mpi --time 2m --wait"
        assert (
            "sum 10 on 2 mine" in ada.submit(flags, "python", "-c", MPI_SUM, before="MINE=mine")[1]
        )

    def test_a_kept_script_runs_without_submit(self, ada):
        ada.sh(
            "hpcdeploy submit --env torch --nodes 2 --dry-run -- sh -c 'echo $RANK >> ran' > job.sh"
        )
        submitter = re.search("with: (.*) FILE", ada.sh("cat job.sh"))[1]
        ada.sh(f"{'/opt/pbs/bin/' * (self.kind == 'pbs')}{submitter} job.sh")
        ada.until('[ "$(sort ran | xargs)" = "0 1" ]')

    def test_a_request_that_cannot_be_met_is_refused_with_what_would_fit(self, ada):
        document = json.loads(
            ada.sh("hpcdeploy submit --env torch --nodes 4 --gpus 8 --json -- true", code=2)
        )
        assert "--nodes 3 --gpus 2" in problem(document, "no-fit")["remedy"]
        assert (document["job_id"], ada.sh("ls")) == (None, "")

    def test_a_sweep_that_is_killed_resumes_and_loses_and_repeats_no_finished_trial(self, ada, lab):
        ada.sh("cat > trial.sh", input=TRIAL)
        ada.sh(f"hpcdeploy {SWEEP} >/dev/null 2>&1 & echo $! > pid")
        ada.until('[ "$(wc -l < started)" = 7 ] && [ "$(ls trial.sweep/[0-9]*.json | wc -l)" = 4 ]')
        before = ada.sh("cat trial.sweep/[1-4].json")
        ada.sh("kill -KILL $(cat pid)")
        ada.sh(
            "hpcdeploy job cancel "
            f"{shlex.quote(json.loads(ada.sh('cat trial.sweep/job.json'))['id'])}"
        )
        for node in NODES:
            lab.wait_until(node, "! pgrep -f '^sh trial.sh' >/dev/null")
        # As if a task had been killed while it wrote.
        ada.sh(
            "cd trial.sweep; printf '{\"op_co' >> optuna.journal; "
            "ln -s optuna.journal optuna.journal.lock; touch ../go"
        )

        document = json.loads(ada.sh(f"hpcdeploy {SWEEP}"))
        started = [line.split() for line in ada.sh("cat started").splitlines()]
        assert sorted(map(int, ada.sh("cat ended").split())) == list(range(1, 13))
        assert sorted(int(number) for number, _, _ in started) == sorted([*range(1, 13), 5, 6, 7])
        assert len({(number, x) for number, x, _ in started}) == 12
        assert sorted({host for _, _, host in started}) == NODES
        assert ada.sh("cat trial.sweep/[1-4].json") == before
        best = min((float(x) for _, x, _ in started), key=lambda x: abs(x - 1))
        assert (len(document["trials"]), document["best"]["parameters"]) == (12, {"x": best})
        states = (
            "import optuna; from optuna.storages.journal import *; "
            "s = JournalStorage(JournalFileBackend('trial.sweep/optuna.journal')); "
            "print(*(t.state.name for t in optuna.load_study(study_name='sweep', "
            "storage=s).trials))"
        )
        assert (
            ada.sh(f"module load torch; python -c {shlex.quote(states)}").split()
            == ["COMPLETE"] * 12
        )
        assert json.loads(ada.sh(f"hpcdeploy {SWEEP}"))["job_id"] is None
