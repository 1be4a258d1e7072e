"""What `plan` and `apply` do to hosts that have drifted, failed, or belong to someone else."""

import json

import pytest

from tests.lab.harness import SITE_FILES
from tests.support import changes, checks, hpcdeploy, needs_root, problem, run

pytestmark = [needs_root, pytest.mark.slow]

HOSTS = ["head1", "node1", "node2", "node3"]
# Nothing here may be expanded by Ansible, Jinja, Lua or a shell.
AWKWARD = """é {{ 6*7 }} {% raw $(touch /tmp/ran) `id` ${#a[@]} "q" 'q' \\n ]] #"""


def test_shared_storage_is_written_once_and_works_everywhere(small):
    made = changes(small.applied)
    assert made["command:install tools"] == made["command:home of ada"] == ["head1"]
    assert checks(small.applied, "pass")["env.smoke"] == HOSTS


def test_drift_is_found_on_its_host_without_a_write_and_only_that_is_mended(small):
    small.sh("node1", "systemctl stop slurmd; echo changed > /etc/hostname; hostname changed")
    small.sh(
        "node2", "chmod 600 /etc/security/limits.d/90-hpcdeploy.conf; sed -i '/node3/d' /etc/hosts"
    )
    small.sh("node3", "ip link set eth0 mtu 1500; apt-get remove -qy lmod; touch /tmp/before")
    expected = {
        "service:slurmd": ["node1"],
        "command:hostname": ["node1"],
        "file:/etc/security/limits.d/90-hpcdeploy.conf": ["node2"],
        "block:/etc/hosts": ["node2"],
        "command:links": ["node3"],
        "package:lmod": ["node3"],
    }
    planned = small.json("plan", "--exit-code", code=3)
    assert changes(planned) == expected
    assert any("+10.77.0.13 node3" in change["diff"] for change in planned["changes"])
    assert small.sh("node3", "find / -xdev -type f -newer /tmp/before ! -path '/var/log/*'") == ""
    assert changes(small.apply("--yes", "--limit", "node[2-3]"), status="done").keys() == {
        name for name, hosts in expected.items() if hosts != ["node1"]
    }
    assert changes(small.apply(), status="done") == {
        "service:slurmd": ["node1"],
        "command:hostname": ["node1"],
    }
    small.assert_in_step()


def test_a_new_file_under_an_old_daemon_is_a_planned_restart(small):
    # What a run leaves that is killed between the write and the restart.
    with small.edited(("max_time: 30m", "max_time: 45m")):
        small.sh("head1", "sed -i s/00:30:00/00:45:00/ /etc/slurm/slurm.conf")
        assert (
            changes(small.apply())
            == {"service:slurmctld": ["head1"], "service:slurmd": HOSTS[1:]} | SITE_FILES
        )
        assert small.sh("node1", "sinfo -h -p short -o %l") == "45:00"
    small.apply()


def test_a_daemon_that_fails_gives_host_step_journal_and_remedy_and_blocks_the_nodes(small):
    with small.edited(("scheduler:\n", "scheduler:\n  settings: {SchedulerType: sched/absent}\n")):
        document = small.apply(code=1)
    found = problem(document, "failed")
    assert found["message"].startswith("head1: Failed at the service slurmctld:")
    assert "Journal of slurmctld on head1" in found["message"]
    assert "sched/absent" in found["message"]
    assert "`settings`" in found["remedy"]
    assert changes(document, status="failed") == {"service:slurmctld": ["head1"]}
    assert changes(document, status="blocked") == {"service:slurmd": HOSTS[1:]}
    small.apply()
    small.assert_in_step()


def test_a_slurm_conf_that_slurm_cannot_read_never_replaces_the_good_one(small):
    with small.edited(("scheduler:\n", "scheduler:\n  settings: {NoSuchKey: 1}\n")):
        document = small.apply(code=1)
    assert "unrecognized key: NoSuchKey" in problem(document, "failed")["message"]
    assert changes(document, status="failed") == {"file:/etc/slurm/slurm.conf": ["head1"]}
    small.assert_in_step()


def test_an_unreachable_host_is_named_and_the_others_finish(small):
    for host in HOSTS:
        small.sh(host, "rm /etc/security/limits.d/90-hpcdeploy.conf")
    with small.broken("node2", "systemctl stop ssh", "systemctl start ssh"):
        document = small.apply(code=1)
    assert document["unreachable"] == ["node2"]
    assert list(changes(document, status="done").values()) == [["head1", "node1", "node3"]]
    assert list(changes(small.apply()).values()) == [["node2"]]


def test_a_host_that_fails_alone_in_a_play_holds_up_no_other(small):
    small.sh("node1", "sed -i '/node3/d' /etc/hosts")
    small.sh("node2", "rm /etc/security/limits.d/90-hpcdeploy.conf")
    with small.broken("node1", "mount --bind -o ro /etc/hosts /etc/hosts", "umount /etc/hosts"):
        document = small.apply(code=1)
    assert changes(document, status="failed") == {"block:/etc/hosts": ["node1"]}
    assert list(changes(document, status="done").values()) == [["node2"]]
    small.apply()


def test_a_host_with_another_system_is_refused_before_any_change(small):
    with small.edited(("debian-13", "debian-12"), ("users:\n", "users:\n  new: {uid: 2005}\n")):
        assert "runs debian 13" in problem(small.apply(code=2), "wrong-os")["message"]
    small.sh("head1", "id new", code=1)


def test_cgroups_are_refused_on_hosts_without_them(small):
    with small.edited(("scheduler:\n", "scheduler:\n  cgroups: true\n")):
        assert problem(small.apply(code=2), "no-cgroups")["message"].startswith("node[1-3]")


def test_a_user_is_adopted_gets_keys_is_locked_and_comes_back(small, tmp_path):
    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", AWKWARD, "-f", tmp_path / "key")
    key = (tmp_path / "key.pub").read_text().strip()
    lin = (
        "users:\n",
        f"users:\n  lin: {{uid: 2002, groups: video, ssh_keys: {json.dumps(key)}}}\n",
    )
    login = "ssh -i /tmp/key -o BatchMode=yes -o StrictHostKeyChecking=no lin@head1 id"
    small.sh("head1", "umask 077; cat > /tmp/key", input=(tmp_path / "key").read_text())
    small.sh("node2", "useradd -u 1500 lin")
    with small.edited(lin):
        assert problem(small.apply("--yes", code=2), "adopt")["message"].startswith(
            "node2: user:lin"
        )
        small.sh("head1", "id lin", code=1)
        small.apply("--adopt", "users")
        assert small.sh("head1", login) == "uid=2002(lin) gid=2002(lin) groups=2002(lin),44(video)"
        assert key in small.sh("head1", "cat /etc/ssh/hpcdeploy-keys/lin").splitlines()

    assert problem(small.apply(code=2), "confirm")
    assert changes(small.apply("--yes"), action="remove") == {
        "user:lin": HOSTS,
        "command:key for the jobs of lin": ["head1"],
    }
    assert small.sh("head1", f"{login} || echo refused; ls -d ~lin").endswith("refused\n/home/lin")
    small.assert_in_step()

    with small.edited(lin):
        assert "lets lin log in again" in problem(small.apply(code=2), "confirm")["message"]
        small.apply("--yes")
        assert small.sh("head1", login).startswith("uid=2002")
    small.apply("--yes")


def test_another_clusters_slurm_is_not_replaced_unasked(small):
    records = "/var/lib/hpcdeploy/small/owned"
    with small.broken("head1", f"mv {records} /root/owned", f"mv /root/owned {records}"):
        with small.edited(("max_time: 30m", "max_time: 45m")):
            found = problem(small.apply("--yes", code=2), "adopt")
        assert "00:30:00" in small.sh("head1", "cat /etc/slurm/slurm.conf")
    assert "/etc/slurm/slurm.conf" in found["message"]
    assert "--adopt scheduler" in found["remedy"]


def test_variables_arrive_as_typed_and_go_again(small):
    text = json.dumps(AWKWARD)
    with small.edited(
        ("users:", f"variables: {{SITE: {text}, KIND: login}}\nusers:"),
        ("[bzip2]", f"[bzip2], variables: {{OWN: {text}}}"),
        ("cpus: 2,", f"cpus: 2, variables: {{KIND: {text}}},"),
    ):
        small.apply()
        assert (
            small.as_ada("module load tools; srun printenv SITE OWN KIND").splitlines()
            == [AWKWARD] * 3
        )
        assert small.as_ada("KIND=mine srun printenv KIND") == "mine"
        assert small.sh("node2", ". /apps/hpcdeploy/activate/tools; printenv OWN") == AWKWARD
    small.apply("--yes")
    assert small.as_ada("srun sh -c 'echo ${SITE-gone} ${KIND-gone}'") == "gone gone"
    small.sh("node1", "test ! -e /tmp/ran")
    small.assert_in_step()


def test_a_replaced_file_comes_back_and_a_new_one_goes(small):
    (small.file.parent / "notice").write_text("ours\n")
    small.sh("node1", "echo original > /etc/notice")
    with small.edited(
        ("users:", "extras: {a: {nodes: [node1, node2], files: {/etc/notice: notice}}}\nusers:")
    ):
        small.apply("--adopt", "base")
        assert [small.sh(host, "cat /etc/notice") for host in ("node1", "node2")] == ["ours"] * 2
    with small.edited(("users:", "extras: {}\nusers:")):
        small.apply("--yes")
    assert small.sh("node1", "cat /etc/notice; rm /etc/notice") == "original"
    small.sh("node2", "test ! -e /etc/notice")
    small.assert_in_step()


def test_nodes_can_take_their_time_from_the_controller(small):
    assert "the service chrony (a container has" in hpcdeploy("plan", small.file).stdout
    # Containers must not set the clock: -x and -Q use the written configuration and only measure.
    with small.broken("head1", "chronyd -x", "kill $(cat /run/chrony/chronyd.pid)"):
        assert "System clock wrong by" in small.sh("node1", "chronyd -Q -t 30 2>&1")


def test_a_host_comes_back_whole_after_a_reboot(small):
    boot = small.sh(
        "node2",
        "ip link set eth0 mtu 1500; cat /proc/sys/kernel/random/boot_id; systemctl reboot",
        code=None,
    )
    small.wait_until(
        "node2",
        f"! grep -q {boot} /proc/sys/kernel/random/boot_id && scontrol show slurmd >/dev/null",
    )
    small.assert_in_step()


def test_ctrl_c_ends_apply_cleanly_and_the_next_one_finishes(small):
    small.sh("node1", "apt-get remove -qy lmod; rm /etc/security/limits.d/90-hpcdeploy.conf")
    with small.started("apply", "--yes", "--verbose") as started:
        started.until("[base] node1: file:")
        started.process.send_signal(2)
        document = started.end(130)
    assert problem(document, "interrupted")
    assert changes(document, status="done") == {
        "file:/etc/security/limits.d/90-hpcdeploy.conf": ["node1"]
    }
    small.apply()
    small.assert_in_step()


def test_a_gpu_node_joins_and_slurm_hands_out_its_devices(small):
    hardware = (
        "cpus: {sockets: 2, cores: 1}, memory: 8GiB, gpus: [{model: l4, count: 2}, {model: "
        "t4, type: old}]"
    )
    with small.edited(
        (
            "storage:",
            f"  gpu: {{hosts: gpu1.lab, addresses: {{cluster: 10.77.0.50}}, {hardware}}}\nstorage:",
        ),
        ("nodes: [node1]", "nodes: [node1, gpu]"),
        ("[bzip2]", "[bzip2], cuda: none"),
    ):
        small.up()
        assert checks(small.json("apply", "--yes"), "pass")["gpu.count"] == ["gpu1.lab"]
        visible = "srun -p short --gres=gpu:{} printenv CUDA_VISIBLE_DEVICES"
        assert [small.as_ada(visible.format(gres)) for gres in ("l4:2", "old:1")] == ["0,1", "2"]
    assert changes(small.apply("--yes"), action="remove") == {
        "file:/etc/slurm/gres.conf": ["head1"]
    }
    assert small.sh("head1", "sinfo -h -o %N") == "node[1-3]"


def test_hosts_that_share_a_prefix_without_saying_so_do_not_spoil_it(small):
    with small.edited(("  apps: {kind: external, path: /apps}\n", "")):
        small.sh("head1", "rm -r /apps/hpcdeploy/envs/tools")
        assert (
            changes(small.apply(), status="done")
            == {"command:install tools": HOSTS, "command:publish tools": HOSTS} | SITE_FILES
        )
    assert small.as_ada(
        "module load tools; echo hello | bzip2 | bzip2 -d; command -v bzip2"
    ).startswith("hello\n/apps")
    assert changes(small.apply()) == SITE_FILES
