"""The same commands under every scheduler, as an ordinary user.

One lab gets each scheduler in turn.
"""

import json
import os
import random
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests import containers
from tests.lab.harness import Lab
from tests.support import BIN, changes, checks, finding, needs_root, problem

pytestmark = [needs_root, pytest.mark.slow]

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


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    containers.make_base(folder / "base")
    with Lab(folder, FILE) as lab:
        yield lab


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


class Queued(Common):
    daemon: str

    def test_validate_runs_a_job_on_each_node_and_names_the_one_that_runs_none(self, lab):
        passed = checks(
            lab.json("validate", "--only", "scheduler.nodes,scheduler.job,scheduler.shm"), "pass"
        )
        assert (
            passed["scheduler.nodes"] == passed["scheduler.job"] == passed["scheduler.shm"] == NODES
        )
        with lab.broken("node2", f"systemctl stop {self.daemon}", "true"):
            document = lab.json("validate", "--only", "scheduler.nodes,scheduler.job", code=1)
            assert {host for hosts in checks(document, "fail").values() for host in hosts} == {
                "node2"
            }
        assert changes(lab.apply()) == {f"service:{self.daemon}": ["node2"]}

    def test_a_change_that_would_harm_a_job_drains_its_host_and_waits(self, ada, lab):
        job, _ = ada.submit(
            "--env torch --hosts node3", "sh", "-c", "touch up; until [ -e go ]; do sleep 0.2; done"
        )
        ada.until("[ -e up ]")
        lab.sh("node3", "hostname wrong")
        with lab.started("apply", "--yes", "--no-validate") as run:
            assert job.partition(".")[0] in run.until("Waiting for job")
            warned = finding(
                lab.json("validate", "--only", "scheduler.nodes"), "scheduler.nodes", "warn"
            )
            assert (warned["hosts"], "draining: hpcdeploy apply" in warned["message"]) == (
                ["node3"],
                True,
            )
            lab.sh("node3", "hostname node3")
            ada.sh("touch go")
            run.end()
        assert "Resumed node3" in run.said
        assert (
            checks(lab.json("validate", "--only", "scheduler.nodes"), "pass")["scheduler.nodes"]
            == NODES
        )


class WithAdminCommand(Queued):
    native: str
    show_queue: str
    spoil_queue: str

    def test_queues_follow_the_file_and_an_admins_own_stays(self, ada, lab):
        with lab.edited(
            ("short: {nodes: [node1], max_time: 30m}", f"other: {{settings: {self.native}}}")
        ):
            lab.apply()
            lab.assert_in_step()
            assert "4242" in lab.sh("head1", self.show_queue.format("other"))
            lab.sh("head1", f"! {self.show_queue.format('short')}")
        lab.apply()
        lab.sh("head1", f"! {self.show_queue.format('other')}")
        lab.sh("head1", self.spoil_queue)
        (change,) = lab.json("plan")["changes"]
        assert re.fullmatch(r"queue short: \S+ 0?1:00:00 -> 00:30:00", change["diff"])
        lab.apply()
        lab.sh("head1", self.show_queue.format("own"))
        ada.submit("--env torch --partition short --wait", "sh", "-c", "[ $(hostname) = node1 ]")


class TestWithoutScheduler(Common):
    kind = "none"

    def test_a_job_is_ended_at_its_time(self, ada, lab):
        ada.submit("--env torch --hosts node1 --time 2s --wait", "sleep", "4321", code=124)
        lab.wait_until("node1", "! pgrep -fx 'sleep 4321' >/dev/null")

    def test_ranks_end_when_the_submitting_host_loses_the_job(self, ada, lab):
        job, _ = ada.submit(
            "--env torch --hosts node1", "sh", "-c", "trap '' TERM; sleep 4321 & touch up; wait"
        )
        ada.until("[ -e up ]")
        lab.sh("head1", "kill -KILL $(pgrep -u ada -f 'launch --by')")
        lab.wait_until("node1", "! pgrep -fx 'sleep 4321' >/dev/null")
        ada.sh(f"hpcdeploy job wait {job}", code=137)


class TestSlurm(Queued):
    kind, daemon = "slurm", "slurmd"

    def test_the_same_line_trains_from_an_image(self, ada):
        _, log = ada.submit(
            "--image torch --nodes 2 --gpus 2 --wait", "python", f"{EXAMPLES}/torch_parallel.py"
        )
        assert_trained(log, 4)

    def test_an_image_has_one_mpi_world_its_binds_and_the_arguments_as_typed(self, ada):
        flags = "--image torch --nodes 3 --mpi --bind /etc/hostname:/mnt/name --wait"
        program = f"{MPI_SUM}\n{SHOW}\nassert open('/mnt/name').read().strip() == facts['host']"
        assert (
            "sum 6 on 3 $(id)"
            in ada.submit(flags, "python", "-c", program, *AWKWARD, before="MINE='$(id)'")[1]
        )
        assert [rank["arguments"] for rank in ada.ranks()] == [AWKWARD] * 3

    def test_a_sweep_runs_in_an_image_and_goes_on_past_failed_trials(self, ada):
        flags = (
            "--image torch --trials 2 --param word='choice:a b,c' --metric score --maximize --json"
        )
        document = json.loads(
            ada.sh(
                f"hpcdeploy sweep {flags} -- sh -c 'echo score=$0; [ $0 = 1 ]' {{trial}} {{word}}"
            )
        )
        assert [(trial["value"], trial["failure"]) for trial in document["trials"]] == [
            (1, ""),
            (None, "exit code 1"),
        ]
        assert problem(document, "trials-failed")["severity"] == "warning"

    def test_validate_trains_the_examples_and_fails_when_one_cannot_learn(self, lab):
        document = lab.json("validate", "--only", "env.examples")
        passed = [
            c["message"].split()[1]
            for c in document["checks"]
            if (c["id"], c["status"]) == ("env.examples", "pass")
        ]
        assert passed == [
            "keras_cnn.py",
            "keras_gan.py",
            "keras_lstm.py",
            "keras_rnn.py",
            "torch_parallel.py",
        ]
        # A library whose ranks keep their gradients to themselves.
        file = "$(echo /apps/hpcdeploy/envs/torch/*/lib/python3.??/site-packages/torch/nn/parallel/__init__.py)"
        damage = (
            f"cp {file} /root/whole.py; rm {file}; (cat /root/whole.py; "
            "echo 'DistributedDataParallel = lambda m: m') >"
        )
        path = lab.sh("head1", f"echo {file}")
        with (
            lab.broken("head1", f"{damage} {path}", f"cp /root/whole.py {path}"),
            lab.edited(("  tf: {recipe: tensorflow, cuda: none}\n", "")),
        ):
            document = lab.json("validate", "--only", "env.examples", code=1)
        assert "data failed: its loss is" in finding(document, "env.examples")["message"]


class TestGridEngine(WithAdminCommand):
    kind, daemon, native, show_queue = (
        "gridengine",
        "gridengine-exec",
        "{h_stack: 4242M}",
        "qconf -sq {}",
    )
    spoil_queue = (
        "qconf -mattr queue h_rt 01:00:00 short\n"
        "qconf -sq | sed 's/^qname.*/qname own/; s/^pe_list.*/pe_list NONE/' > /tmp/own; "
        "qconf -Aq /tmp/own"
    )


@pytest.mark.skipif(
    "OPENPBS_PACKAGES" not in os.environ, reason="OPENPBS_PACKAGES names no folder of .deb files"
)
class TestPbs(WithAdminCommand):
    """The folder has openpbs-server, -execution and -client for Debian 12, all that they need, and
    a Packages file.
    """

    kind, daemon, native, show_queue = (
        "pbs",
        "pbs",
        "{max_array_size: 4242}",
        "/opt/pbs/bin/qstat -Qf {}",
    )
    spoil_queue = (
        "PATH=/opt/pbs/bin:$PATH; qmgr -c 'set queue short resources_max.walltime = 01:00:00'\n"
        "qmgr -c 'create queue own queue_type = execution'"
    )
    add_source = (
        "echo 'deb [trusted=yes] file:/apps/openpbs ./' > /etc/apt/sources.list.d/openpbs.list"
    )

    def test_mpi_has_one_world_across_hosts(self, ada):
        """Not here, and `submit` says so."""
        document = json.loads(ada.sh("hpcdeploy submit --env torch --mpi --json -- true", code=2))
        assert "under PBS" in problem(document, "usage")["message"]

    def test_a_login_host_gets_the_client_and_submits(self, lab):
        login = (
            "  login: {hosts: login1, roles: [login], addresses: {cluster: 10.77.0.2}}\n"
            "  compute:\n"
        )
        with lab.edited(("  compute:\n", login)):
            lab.up()
            lab.sh("login1", self.add_source)
            assert changes(lab.apply("--yes"))["package:openpbs-client"] == ["login1"]
            lab.assert_in_step()
            line = (
                "A=mine hpcdeploy submit --env torch --partition short --wait -- sh -c 'echo $A on "
                "$(hostname)'"
            )
            assert "mine on node1" in lab.sh("login1", f"su - ada -c {shlex.quote(line)}")

    @classmethod
    def prepare(cls, lab):
        packed = subprocess.Popen(
            ["tar", "-C", Path(os.environ["OPENPBS_PACKAGES"]), "-c", "."], stdout=subprocess.PIPE
        )
        unpack = "mkdir -p /apps/openpbs; tar -C /apps/openpbs -x"
        with packed:
            words = [BIN / "hpcdeploy", "lab", "exec", lab.file, "head1", "--", "sh", "-ec", unpack]
            subprocess.run(words, stdin=packed.stdout, stdout=sys.stderr, check=True)
        for host in ("head1", *NODES):
            lab.sh(host, cls.add_source)
