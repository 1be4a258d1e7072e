"""A lab that a release deployed, taken over by today's code while a job runs."""

import json
import sys

import pytest

from tests.compat import release
from tests.lab.harness import SMALL, Lab
from tests.support import checks, needs_root, run

pytestmark = [needs_root, pytest.mark.slow]

RELEASES = {"0.1.0": "de18cfc", "0.2.0": "6800c9c"}
FILE = (
    SMALL.replace("name: small", "name: upgraded")
    .replace("node[1-3]", "node[1-2]")
    .replace("ada: {uid: 2001}", "ada: {uid: 2001, account: vision, groups: video, ssh_keys: KEY}")
    .replace("scheduler:\n", "scheduler:\n  health_check: 5m\n  accounts: {vision: {}}\n")
    .replace(", memory: 4GiB", ", memory: 4GiB, scratch: /scratch")
)


def logs_in(lab, host):
    login = f"ssh -i /root/key -o BatchMode=yes -o StrictHostKeyChecking=no ada@{host} id -un"
    return lab.sh("head1", login, code=None) == "ada"


@pytest.fixture(scope="module", params=RELEASES)
def lab(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("upgrade")
    variables = release.install(RELEASES[request.param], folder)
    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key")
    key = json.dumps((folder / "key.pub").read_text().strip())

    def apply_with_the_release():
        command = (sys.executable, "-m", "hpcdeploy", "apply", lab.file, "--no-validate")
        run(*command, cwd=folder, env=variables)

    with Lab(folder, FILE.replace("KEY", key)) as lab:
        apply_with_the_release()
        lab.file.write_text(lab.file.read_text().replace("30m", "45m"))
        apply_with_the_release()
        assert "Contain" not in lab.sh("head1", "cat /etc/slurm/slurm.conf"), "Today's code ran."
        lab.sh("head1", "umask 077; cat > /root/key", input=(folder / "key").read_text())
        yield lab


def test_the_plan_drains_reboots_removes_and_asks_nothing(lab):
    with lab.job("-w", "node1"):
        plan = lab.json("plan")
    assert (plan["consequences"], plan["problems"]) == ([], [])
    assert {change["cost"] for change in plan["changes"]} <= {"live", "restart"}
    assert [change for change in plan["changes"] if change["action"] == "remove"] == []


def test_apply_passes_its_checks_while_a_job_goes_on_and_its_owner_still_reaches_it(lab):
    with lab.job("-w", "node1") as job:
        assert "scheduler.job" in checks(lab.json("apply"), "pass")
        assert [logs_in(lab, host) for host in ("head1", "node1", "node2")] == [True, True, False]
        lab.finish(job)
    assert not logs_in(lab, "node1")
    lab.assert_in_step()


def test_the_old_history_opens_and_rollback_goes_to_a_state_of_the_release(lab):
    history = lab.json("history", "--show", "1")
    assert [entry["status"] for entry in history["entries"][:2]] == ["done", "done"]
    assert "max_time: 30m" in history["file"]
    lab.json("rollback", "--to", "1", "--yes", "--no-validate")
    assert lab.sh("head1", "sinfo -h -p short -o %l") == "30:00"
    assert logs_in(lab, "node2")
    assert lab.as_ada("srun -w node2 hostname") == "node2"
    lab.json("apply", "--yes", "--no-validate")
    lab.assert_in_step()
