"""The real Ansible that `apply` starts, on this machine."""

import pytest

from hpcdeploy.deploy import runner
from hpcdeploy.playbooks.tree import tree
from hpcdeploy.state.parts import Part
from hpcdeploy.state.resources import HOST, Command

LOCAL = "connection: local\nbecome: false\nnodes: {here: {hosts: here}}\n"


def test_one_ansible_runs_each_tree_after_the_last_and_stops_where_it_is_told_to(load, tmp_path):
    cluster = load(LOCAL)
    log = tmp_path / "log"
    log.touch()
    failures = []

    def note(name, guard="false", then="true"):
        return Command(name=name, guard=guard, script=f"echo {name} {HOST} $PPID >> {log}; {then}")

    def on_event(event):
        if event.kind == "failed":
            failures.append((event.task, event.said))

    def job(**roles):
        parts = [Part("here", name, "base", "base", own) for name, own in roles.items()]
        return runner.Job(tree(cluster, parts), on_event)

    def jobs():
        yield job(one=(note("a"), note("in-place", guard="true"), note("b")), two=(note("c"),))
        assert len(log.read_text().splitlines()) == 3
        yield job(one=(note("d", then="echo no room; false"), note("e")), two=(note("f"),))
        yield job(one=(note("g"),))
        raise OSError("the lock is lost")

    with pytest.raises(OSError, match="the lock is lost"):
        runner.run(jobs())
    names, hosts, parents = zip(*map(str.split, log.read_text().splitlines()), strict=True)
    assert names == ("a", "b", "c", "d", "g")
    assert (set(hosts), len(set(parents))) == ({"here"}, 1)
    assert failures == [("Apply d", "no room")]
