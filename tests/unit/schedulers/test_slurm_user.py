"""A site's own Slurm seldom runs under the id that Debian reserves."""

from hpcdeploy.agent.probe.system import UnixAccount


def test_a_sites_slurm_user_keeps_its_ids_and_new_hosts_get_them(fake):
    site = fake()
    for name in ("head1", "node1", "node2"):
        site.hosts[name].accounts["slurm"] = UnixAccount(
            202, 203, "/etc/slurm", "/sbin/nologin", ["slurm"], "", ""
        )
    problems = site.apply("--yes", "--adopt", "scheduler", code=2)["problems"]
    (refusal,) = [problem for problem in problems if problem["code"] == "scheduler-ids"]
    assert "`scheduler.uid: 202` and `scheduler.gid: 203`" in refusal["remedy"]

    site.edit(("  kind: slurm\n", "  kind: slurm\n  uid: 202\n  gid: 203\n"))
    site.apply("--yes")
    accounts = [host.accounts["slurm"] for host in site.hosts.values()]
    assert {(account.uid, account.gid) for account in accounts} == {(202, 203)}


def test_no_user_may_have_the_uid_of_slurm(errors):
    (problem,) = errors(
        "nodes: {head: {hosts: head1, roles: [controller, compute]}}\n"
        "scheduler: {uid: 1500}\nusers: {ada: {uid: 1500}}"
    )
    assert problem.message == "slurm has uid 1500 too."
