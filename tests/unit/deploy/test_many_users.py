"""The work of a plan does not grow with users times hosts."""

import pytest

from hpcdeploy.agent.probe.homes import HasHome
from tests.support import changes

USERS = "".join(f"  u{number}: {{uid: {3000 + number}}}\n" for number in range(5))


@pytest.fixture
def site(fake):
    site = fake()
    site.edit(("users:\n", f"storage: {{home: {{kind: external, path: /home}}}}\nusers:\n{USERS}"))
    return site.deployed()


def readers_of_homes(site, code=0):
    readers = set()
    for host in site.hosts.values():

        def answer(question, host=host):
            readers.add(host.name)
            return host._run(repr(question))

        host.answers[HasHome] = answer
    return readers, site.run("plan", code=code)


def test_one_host_reads_the_shared_homes_and_another_does_while_it_is_away(site):
    assert readers_of_homes(site)[0] == {"head1"}
    site.hosts["head1"].reachable = False
    site.hosts["node1"].remove("command:home of u3")
    readers, plan = readers_of_homes(site, code=1)
    assert (readers, changes(plan)["command:home of u3"]) == ({"node1"}, ["node1"])


def test_one_account_that_differs_on_one_of_like_hosts_is_found(site):
    site.hosts["node3"].remove("user:u2")
    del site.hosts["node2"].files["/etc/ssh/hpcdeploy-keys/u4"]
    assert changes(site.run("plan")) == {
        "user:u2": ["node3"],
        "file:/etc/ssh/hpcdeploy-keys/u4": ["node2"],
    }


def test_a_host_keeps_one_record_of_its_users(site):
    site.edit(("users:\n", "users:\n  eve: {uid: 2009}\n"))
    site.apply()
    (record,) = site.hosts["node1"].glob("*/owned/users-*.json")
    assert {"user:eve", "user:u0"} <= set(site.hosts["node1"].text(record).split('"'))
