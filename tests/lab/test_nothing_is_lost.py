"""No job is killed, and no data is lost, under default settings."""

import json

import pytest

from tests.lab.saved_site import FILE, Site, said
from tests.support import needs_root, run

pytestmark = [needs_root, pytest.mark.slow]

FORGOTTEN = "/var/lib/hpcdeploy /var/spool/slurmctld /etc/munge/munge.key /var/lib/mysql"
KEYS = ("first", "second", "third")


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """The file of each private key, and its public key as a cluster file has it."""
    folder = tmp_path_factory.mktemp("keys")
    for name in KEYS:
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", name, "-f", folder / name)
    return {
        name: (folder / name, json.dumps((folder / f"{name}.pub").read_text().strip()))
        for name in KEYS
    }


@pytest.fixture(scope="module")
def deployed(tmp_path_factory, keys):
    text = FILE
    for name, (_, public) in keys.items():
        text = text.replace(f"*{name}", public)
    with Site(tmp_path_factory.mktemp("site"), text) as site:
        site.deploy()
        for name, (private, _) in keys.items():
            site.sh("head1", f"umask 077; cat > /root/{name}", input=private.read_text())
        site.save()
        yield site


@pytest.fixture
def site(deployed):
    """Slurm with accounts and two users, as the first apply left it."""
    deployed.restore()
    deployed.wait_until("head1", "sacctmgr -n show cluster | grep -q site")
    deployed.wait_until("head1", "sinfo -hN -o %T | grep -cx idle | grep -qx 2")
    return deployed


def test_an_emptied_controller_gives_no_new_key_and_once_restored_the_job_finishes(site):
    job, key = site.start_job("ada", "-w", "node1"), "sha256sum /etc/munge/munge.key"
    before = site.sh("node1", key)
    stop = "systemctl stop slurmctld slurmdbd mariadb munge"
    site.sh("head1", f"{stop}; tar -Pcf /root/backup {FORGOTTEN}; rm -r {FORGOTTEN}")
    site.sh("head1", "mariadb-install-db --user=mysql")
    refusal = site.apply()
    assert site.sh("node1", key) == before
    assert (refusal["code"], "restore" in said(refusal).lower()) == (2, True)
    site.sh("head1", f"{stop}; rm -rf {FORGOTTEN}; tar -Pxf /root/backup")
    site.deploy()
    site.finish(job)


def test_a_folder_with_data_does_not_become_scratch(site):
    data = "for n in $(seq 20); do mkdir -p /data/jobs/$n; touch /data/jobs/$n/thesis; done"
    site.sh("node1", f"{data}; chmod 750 /data")
    site.edit(("memory: 4GiB", "memory: 4GiB, scratch: /data"))
    refusal = site.run("apply")
    assert site.sh("node1", "ls /data/jobs/*/thesis | wc -l; stat -c %a /data") == "20\n750"
    assert (refusal["code"], "jobs/1" in said(refusal)) == (2, True)


def test_a_job_neither_gets_nor_deletes_a_folder_that_was_not_made_for_it(site):
    site.edit(("memory: 4GiB", "memory: 4GiB, scratch: /scratch"))
    site.deploy()
    site.sh("node1", "install -d -o lin /scratch/jobs/1; touch /scratch/jobs/1/thesis")
    job, folder = site.as_ada("srun -w node1 sh -c 'echo $SLURM_JOB_ID $TMPDIR'").split()
    site.wait_until("head1", '[ -z "$(squeue -h)" ]')
    assert job == "1"
    assert site.sh("node1", "stat -c %U /scratch/jobs/1/thesis /scratch/jobs/1") == "root\nlin"
    assert folder != "/scratch/jobs/1"


def test_an_account_with_usage_is_not_deleted_unasked(site):
    site.as_user("lin", "srun sleep 2")
    site.wait_until("head1", "sacct -naX -A speech -o state | grep -q COMPLETED")
    site.edit((", speech: {}", ""), ("account: speech", "account: vision"))
    question = site.apply()
    assert "speech" in site.sh("head1", "sacctmgr -n show association")
    assert (question["code"], "speech" in said(question["problems"])) == (2, True)


def test_a_file_that_is_cut_short_wipes_no_variables(site):
    site.file.write_text(site.file.read_text().partition("storage:")[0])
    site.apply()
    assert site.as_ada("echo $HF_HOME") == "/data/hf"


def test_an_edit_by_hand_is_kept_and_the_output_says_where(site):
    site.sh("head1", "echo MaxArraySize=77 >> /etc/slurm/slurm.conf")
    document = site.apply()
    copies = site.sh("head1", "grep -rlx MaxArraySize=77 /etc /var/lib/hpcdeploy || true").split()
    assert [copy for copy in copies if copy in said(document)]


def test_a_users_own_key_outlasts_a_deleted_marker(site, keys):
    site.as_ada("touch .ssh/authorized_keys; sed -i '/^# END/d' .ssh/authorized_keys")
    site.as_ada(f"echo {keys['third'][1]} >> .ssh/authorized_keys")
    site.edit((keys["first"][1], keys["second"][1]))
    site.deploy()
    assert " third" in site.as_ada("cat .ssh/authorized_keys")


def test_a_linked_file_of_keys_stays_a_link(site, keys):
    site.as_ada("cd .ssh; touch authorized_keys; mv authorized_keys own; ln -s own authorized_keys")
    site.edit((keys["first"][1], keys["third"][1]))
    site.deploy()
    assert site.as_ada("stat -c %F .ssh/authorized_keys") == "symbolic link"


def test_a_retired_node_loses_nothing_until_it_is_empty(site):
    settings = "cat /etc/nccl.conf /etc/security/limits.d/*hpcdeploy*"
    before, job = site.sh("node2", settings), site.start_job("ada", "-w", "node2")
    retired = "  old: {hosts: node2, roles: [], addresses: {cluster: 10.77.0.12}}\nstorage:"
    site.edit(("node[1-2]", "node1"), ("storage:", retired))
    site.apply("--yes", "--wait", "5s")
    assert site.sh("node2", settings, code=None) == before
    site.finish(job)
    document = site.apply("--yes")
    assert (document["code"], "Still drained" in said(document)) == (0, False)


def test_a_daemon_that_cannot_be_stopped_stops_the_rollout(site):
    refusing = '[ "$*" != "stop slurmd" ] || exit 1; exec /bin/systemctl "$@"'
    site.install_programs("node2", systemctl=refusing)
    controller = "systemctl show -p MainPID slurmctld"
    before = site.sh("head1", controller)
    site.edit(("cpus: 2", "cpus: 1"))
    document = site.apply("--yes")
    assert (site.sh("head1", controller), document["code"]) == (before, 1)


def test_a_killed_apply_changes_nothing_more_without_the_lock(site):
    site.file.with_name("note").write_text("text\n")
    slow = "{source: note, validate: '/usr/local/bin/slow %s'}"
    files = f"{{/etc/first: {slow}, /etc/second: note}}"
    site.edit(("variables:", f"extras: {{site: {{nodes: node1, files: {files}}}}}\nvariables:"))
    site.install_programs("node1", slow="touch /run/begun; sleep 10")
    with site.started("apply", "--no-validate"):
        site.wait_until("node1", "test -e /run/begun")
    assert site.sh("node1", "sleep 20; ls /etc/first /etc/second", code=None) == ""
    site.deploy()
    assert site.sh("node1", "cat /etc/first /etc/second") == "text\ntext"
