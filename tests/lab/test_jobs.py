"""The same commands under every scheduler, as an ordinary user.

One lab gets each scheduler in turn.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests import containers
from tests.lab.harness import Lab
from tests.lab.jobs import (
    AWKWARD,
    EXAMPLES,
    FILE,
    MPI_SUM,
    NODES,
    SHOW,
    Common,
    assert_trained,
)
from tests.support import BIN, changes, checks, finding, needs_root, problem

pytestmark = [needs_root, pytest.mark.slow]


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    containers.make_base(folder / "base")
    with Lab(folder, FILE) as lab:
        yield lab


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
        file = "$(echo /apps/hpcdeploy/envs/torch/current/lib/python3.??/site-packages/torch/nn/parallel/__init__.py)"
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
