"""What is done to a host, for each state that it may be in."""

import pytest

from hpcdeploy.agent.changes import driver, firewall, mig
from hpcdeploy.agent.changes.driver import Driver, Installed
from hpcdeploy.agent.changes.firewall import Opening
from hpcdeploy.agent.changes.mig import Split
from hpcdeploy.agent.changes.steps import Refused

DRIVER = Driver("apt", "580", "nvidia-open", "nvidia-closed", (), "true", "nvidia-fabricmanager")
WHOLE = {"nvidia-open": "580.95.05", "nvidia-fabricmanager": "580.95.05"}
HOLD = "hold the driver's packages"


def driver_decisions(installed):
    deciders = (driver.modules_step, driver.manager_step, driver.holding_step)
    steps = filter(None, (decide(DRIVER, installed) for decide in deciders))
    return [(step.what, step.harms_jobs, step.replaces) for step in steps]


@pytest.mark.parametrize(
    ("installed", "expected"),
    [
        (Installed(WHOLE, frozenset(WHOLE), is_loaded=True), []),
        (Installed(WHOLE, is_loaded=True), [(HOLD, False, False)]),
        (
            Installed(WHOLE | {"nvidia-fabricmanager": "580.65.06"}, frozenset(WHOLE), True),
            [("install Fabric Manager 580.95.05", True, False)],
        ),
        (
            Installed({"nvidia-closed": "570.1.1"}, is_loaded=True),
            [
                ("install nvidia-open 580, in place of driver 570.1.1", True, True),
                ("install Fabric Manager of the same version", False, False),
                (HOLD, False, False),
            ],
        ),
        (
            Installed({"nvidia-modprobe": "535.1.1"}),
            [
                ("install nvidia-open 580", False, False),
                ("install Fabric Manager of the same version", False, False),
                (HOLD, False, False),
            ],
        ),
    ],
)
def test_the_driver_its_fabric_manager_and_their_holds(installed, expected):
    assert driver_decisions(installed) == expected


def test_a_driver_from_a_run_file_is_left_alone():
    with pytest.raises(Refused, match="nvidia-uninstall"):
        driver_decisions(Installed({}, is_from_run_file=True))


@pytest.mark.parametrize(
    ("wanted", "found", "expected"),
    [
        ((), [Split(False, [])], []),
        (("3g.40gb", "1g.10gb"), [Split(True, ["1g.10gb", "3g.40gb"])], []),
        ((), [Split(True, [])], [("GPU 0: whole -> whole", False)]),
        (("7g.80gb",), [Split(False, [])], [("GPU 0: whole -> 7g.80gb", False)]),
        ((), [Split(True, ["7g.80gb"])], [("GPU 0: 7g.80gb -> whole", True)]),
        (("7g.80gb",), [], [("split the GPUs, once nvidia-smi lists all 1", False)]),
    ],
)
def test_a_gpu_is_split_only_where_it_differs(wanted, found, expected):
    assert [(step.what, step.replaces) for step in mig.split_steps([wanted], found)] == expected


OPENINGS = [Opening("192.0.2.0/24", 0), Opening("198.51.100.7", 9100)]


@pytest.mark.parametrize(
    ("verb", "script"),
    [
        ("add", "ufw prepend allow from 198.51.100.7 to any port 9100 proto tcp comment hpcdeploy"),
        ("remove", "ufw delete allow from 192.0.2.0/24"),
    ],
)
def test_ufw_opens_what_is_closed_and_closes_what_is_open(verb, script):
    shown = "ufw allow 22\nufw allow from 192.0.2.0/24 comment 'hpcdeploy'\n"
    assert [edit.script for edit in firewall.ufw_edits(verb, OPENINGS, shown)] == [script]


@pytest.mark.parametrize(
    ("verb", "due", "option"),
    [("add", OPENINGS[1:], "--add-rich-rule="), ("remove", OPENINGS[:1], "--remove-source=")],
)
def test_firewalld_opens_what_is_closed_and_closes_what_is_open(verb, due, option):
    (edit,) = firewall.firewalld_edits(verb, OPENINGS, ["firewall-cmd"], "192.0.2.0/24\n", "")
    assert (edit.openings, option in edit.script) == (due, True)
