"""Which drains `job why` lays at a node's door."""

import pytest

from hpcdeploy.agent.schedulers.slurm_causes import fault_during

ECC = "gpu.ecc (hpcdeploy): GPU 3 has errors."


@pytest.mark.parametrize(
    ("when", "reason", "blamed"),
    [
        ("10:30:00", ECC, True),
        ("11:00:20", ECC, True),
        ("09:59:59", ECC, False),
        ("11:05:00", ECC, False),
        ("10:30:00", "apply (hpcdeploy): a new driver", False),
        ("10:30:00", "new fan", False),
    ],
)
def test_only_a_fault_found_during_the_job_or_right_after_it(when, reason, blamed):
    drains = f"n1|Unknown|none\nn2|2030-01-01T{when}|{reason}"
    found = fault_during(drains, "2030-01-01T10:00:00", "2030-01-01T11:00:00")
    assert found == ("n2: gpu.ecc: GPU 3 has errors." if blamed else None)
