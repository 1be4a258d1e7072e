import os

import pytest

from hpcdeploy.agent.logins import Process, processes, to_end

ADA = 2001
JOB = "0::/system.slice/slurmstepd.scope/job_7/step_extern"
TABLE = {
    1: Process(0, 0, "systemd"),
    2: Process(1, 0, "slurmstepd"),
    3: Process(2, ADA, "job", has_terminal=True),
    4: Process(1, ADA, "detached job", cgroups=JOB),
    5: Process(1, ADA, "adopted login", "sshd-session: ada@pts/0", True, JOB),
    6: Process(5, ADA, "shell", has_terminal=True, cgroups=JOB),
    7: Process(1, ADA, "rank's ssh", "sshd: ada@notty"),
    8: Process(7, ADA, "rank"),
    9: Process(1, ADA, "slurmstepd", cgroups="0::/user.slice/user-2001.slice/slurm.scope"),
    10: Process(1, 2002, "another's login", "sshd: lin@pts/1", True),
}


@pytest.mark.parametrize(
    ("only_connections", "only_terminals", "ended"),
    [
        (False, False, [5, 6, 7, 8, 9]),
        (False, True, [5, 6]),
        (True, False, [5, 7]),
        (True, True, [5]),
    ],
)
def test_logins_end_and_jobs_go_on(only_connections, only_terminals, ended):
    assert to_end(TABLE, ADA, only_connections, only_terminals) == ended


def test_this_process_is_read():
    own = processes()[os.getpid()]
    assert (own.parent, own.uid) == (os.getppid(), os.getuid())
