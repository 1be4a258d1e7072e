"""What an admin has set by hand in Slurm."""

import pytest

from tests.support import changes, finding, needs_root

pytestmark = [needs_root, pytest.mark.slow]
STATE = "sinfo -h -p batch -o %a"


@pytest.mark.parametrize(
    "edit", [("30m", "45m"), ("scheduler:\n", "scheduler:\n  settings: {MaxJobCount: 9000}\n")]
)
def test_a_closed_partition_outlasts_a_reconfigure_and_a_restart(small, edit):
    close = "scontrol update PartitionName=batch State="
    with small.broken("head1", f"{close}DRAIN", f"{close}UP"):
        small.assert_in_step()
        with small.edited(edit):
            assert "service:slurmctld" in changes(small.apply())
        assert small.sh("head1", STATE) == "drain"
        document = small.json("validate", "--only", "scheduler", code=1)
        assert "batch, which is drain" in finding(document, "scheduler.partitions")["message"]
        assert "busy" not in str(document)
    small.apply()
    assert small.sh("head1", STATE) == "up"


def test_a_state_in_the_file_is_taken_and_given_up(small):
    with small.edited(("default: true", "default: true, settings: {State: DOWN}")):
        small.apply()
        assert small.sh("head1", STATE) == "down"
    small.apply()
    assert small.sh("head1", STATE) == "up"


def test_any_other_change_to_a_partition_is_drift(small):
    small.sh("head1", "scontrol update PartitionName=short MaxTime=5")
    (change,) = small.json("plan")["changes"]
    assert "short was given MaxTime=00:05:00 by hand" in change["diff"]
    small.apply()
    assert small.sh("head1", "sinfo -h -p short -o %l") == "30:00"
    small.assert_in_step()
