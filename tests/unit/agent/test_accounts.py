"""The step that makes all users, and the questions about their homes."""

import os
import time
from dataclasses import dataclass

import pytest

from hpcdeploy.agent.changes import accounts
from hpcdeploy.agent.changes.accounts import Account
from hpcdeploy.agent.probe.homes import HasJobKey
from hpcdeploy.agent.probe.question import Bundle, Question
from hpcdeploy.agent.probe.system import AccountState, ReadAccount, UnixAccount
from tests.support import needs_root, run

ADA = Account("ada", 2001, 2001, "/home/ada", "/bin/bash", ["video"], None, None)
AS_WANTED = UnixAccount(2001, 2001, "/home/ada", "/bin/bash", ["ada", "video"], "22000", "Ada")


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        (ADA, []),
        (ADA._replace(groups=["video", "sudo"]), ["usermod --groups=sudo --append ada"]),
        (ADA._replace(expiry_day=""), ["usermod --expiredate= ada"]),
        (ADA._replace(full_name="-r"), ["usermod --comment=-r ada"]),
        (ADA._replace(gid=3001), ["groupmod --gid=3001 ada", "usermod --gid=3001 ada"]),
        (ADA._replace(home=None, shell=None, groups=[]), []),
    ],
)
def test_an_account_is_changed_only_where_it_differs(wanted, expected):
    found = AccountState(AS_WANTED, 2001, "ada", "ada")
    assert [" ".join(words) for words in accounts.account_commands(wanted, found)] == expected


def test_a_new_account_of_a_service_cannot_log_in():
    service = Account("slurm", 64030, 64030, None, None, [], None, None)
    group, user = accounts.account_commands(service, AccountState(None, None, None, None))
    assert (group[0], user[0]) == ("groupadd", "useradd")
    assert {"--system", "--shell=/usr/sbin/nologin", "--no-create-home"} <= set(user)


def test_this_machines_files_give_what_its_c_library_gives():
    found = ReadAccount("root", 0, 0, groups=("root", "no such group")).answer()
    assert (found.account.uid, found.uid_holder, found.missing_groups) == (
        0,
        "root",
        ["no such group"],
    )
    assert set(found.account.groups) == set(run("id", "-Gn", "root").stdout.split())


@needs_root
def test_a_jobs_key_counts_only_while_its_own_line_is_there(tmp_path):
    arguments = (str(tmp_path), 0, 0, ".ssh/id", "restrict")
    listing = tmp_path / ".ssh/authorized_keys"

    def is_in_place():
        return not HasJobKey(*arguments).answer().code

    for damage in (lambda: None, (tmp_path / ".ssh/id").unlink, listing.unlink):
        damage()
        assert not is_in_place()
        (command,) = accounts.job_key(*arguments)
        run(*command)
        assert (is_in_place(), len(listing.read_text().splitlines())) == (True, 1)
    assert HasJobKey(*arguments[:-1], "pty").answer().code
    # It looks with the user's rights, and not with root's.
    assert HasJobKey(str(tmp_path), 2001, 2001, *arguments[3:]).answer().code
    listing.unlink()
    os.mkfifo(listing)
    assert "is not a plain file" in HasJobKey(*arguments).answer().out


@dataclass(frozen=True)
class Sleep(Question[float]):
    seconds: float

    def time_limit(self):
        return 0.1 if self.seconds else 60

    def answer(self):
        time.sleep(self.seconds)
        return self.seconds


def test_questions_that_hang_hold_up_no_other_of_their_bundle():
    replies = Bundle((*[Sleep(60)] * 20, Sleep(0))).answer()
    assert replies == [*[{"error": "no answer in 0 s"}] * 20, {"value": 0}]
