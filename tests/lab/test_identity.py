"""Hosts know whose they are, and the history guards against an old file and keeps hand edits."""

import pytest

from tests.support import needs_root, problem

pytestmark = [needs_root, pytest.mark.slow]

FORGOTTEN = "/var/lib/hpcdeploy /var/spool/slurmctld /etc/munge/munge.key"


def test_an_emptied_controller_is_refused_and_once_it_is_restored_the_job_finishes(small):
    empty = f"systemctl stop slurmctld; for p in {FORGOTTEN}; do mv $p $p.away; done"
    restore = f"for p in {FORGOTTEN}; do mv -T $p.away $p; done"
    with small.job("-w", "node1") as job:
        with small.broken("head1", empty, restore):
            assert (
                "node[1-3]" in problem(small.apply("--yes", code=2), "forgotten-nodes")["message"]
            )
        small.apply()
        small.finish(job)


def test_a_renamed_cluster_is_refused(small):
    # A lab is found by its file's name, so the hosts' records are renamed instead.
    rename = "mv /var/lib/hpcdeploy/{} /var/lib/hpcdeploy/{}".format
    with small.broken("node2", rename("small", "other"), rename("other", "small")):
        refusal = problem(small.apply("--yes", "--adopt", "scheduler", code=2), "other-cluster")
    assert refusal["message"] == "node2: these hosts belong to the cluster other, not small."


def test_an_edit_by_hand_is_kept_for_root_alone(small):
    small.sh("head1", "echo MaxArraySize=9 >> /etc/slurm/slurm.conf")
    copy = problem(small.apply(), "hand-edit")["message"].split()[-1].removesuffix(".")
    assert small.sh("head1", f"tail -1 {copy}; stat -c %a {copy}") == "MaxArraySize=9\n600"
    small.assert_in_step()


def test_an_older_file_is_asked_about(small):
    with small.edited(("30m", "35m")):
        small.apply()
    assert "undoes entry" in problem(small.json("apply", code=2), "confirm")["message"]
    small.apply("--yes")
