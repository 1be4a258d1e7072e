"""A partition that is renamed under a job stays, closed, until the job has ended."""

from tests.support import problem


def test_it_is_no_hand_edit_and_no_rollback_drops_it(fake):
    site = fake().deployed()
    site.scheduler.start_job("node1", partition="batch")
    site.edit(("batch:", "main:"))
    renamed = site.apply("--yes")["entry"]
    assert "PartitionName=batch" in site.hosts["head1"].text("/etc/slurm/slurm.conf")

    back = site.run("rollback", "--yes", "--no-validate")
    assert "hand-edit" not in [found["code"] for found in back["problems"]]

    site.log.clear()
    refused = site.run("rollback", "--to", str(renamed), "--yes", "--no-validate", code=2)
    assert "batch" in problem(refused, "jobs-running")["message"]
    assert site.log == []
