"""A controller is lost under a stream of jobs, each of which records its own runs."""

import stat
import sys
from collections import Counter

import pytest

from tests.compat import release
from tests.lab.harness import Lab
from tests.support import needs_root, problem, run

pytestmark = [needs_root, pytest.mark.slow]

FILE = """\
version: 1
name: restored
os: debian-13
connection: lab
networks: {cluster: {subnet: 10.77.0.0/24}}
nodes:
  head: {hosts: head1, roles: [controller, login], addresses: {cluster: 10.77.0.1}}
  compute: {hosts: "node[1-2]", addresses: {cluster: 10.77.0.10 + n}, cpus: 4, memory: 4GiB}
storage: {home: {kind: external, path: /home}}
users:
  ada: {uid: 2001, account: vision}
scheduler:
  accounts: {vision: {}}
  partitions:
    batch: {nodes: [compute], default: true}
"""
# It runs until there is a file of its name.
JOB = """\
#!/bin/sh
echo "start $SLURM_JOB_ID $1$SLURM_ARRAY_TASK_ID" >> runs
until [ -e "go-$1" ]; do sleep 1; done
echo "end $SLURM_JOB_ID $1$SLURM_ARRAY_TASK_ID" >> runs
"""


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """Runs a command of the release 0.2.0."""
    folder = tmp_path_factory.mktemp("release")
    variables = release.install("6800c9c", folder)
    return lambda *words: run(sys.executable, "-m", "hpcdeploy", *words, cwd=folder, env=variables)


@pytest.fixture(scope="module")
def lab(tmp_path_factory, old):
    with Lab(tmp_path_factory.mktemp("restore"), FILE) as lab:
        old("apply", lab.file, "--no-validate")
        lab.as_ada("cat > job", input=JOB)
        yield lab


class Stream:
    def __init__(self, lab):
        self._lab = lab
        self.ids = {}
        lab.as_ada("rm -f go-*; : > runs")

    def submit(self, name, options=""):
        self.ids[name] = self._lab.as_ada(f"sbatch --parsable -o /dev/null {options} job {name}")

    def start(self, name, options=""):
        self.submit(name, options)
        self.await_line("start", name)

    def finish(self, name):
        self._lab.sh("node1", f"touch /home/ada/go-{name}")
        self.await_line("end", name)

    def await_line(self, what, name):
        self._lab.wait_until("node1", f"grep -q '^{what} .* {name}[0-9]*$' /home/ada/runs")

    def await_state(self, name, state):
        listed = f"squeue -h -t all -j {self.ids[name]} -o %T"
        self._lab.wait_until("head1", f'[ "$({listed} | sort -u)" = {state} ]')

    def assert_each_ran_once(self):
        runs = [line.split() for line in self._lab.as_ada("cat runs").splitlines()]
        starts, ends = ([row[1:] for row in runs if row[0] == what] for what in ("start", "end"))
        assert sorted(starts) == sorted(ends)
        assert set(Counter(name for _, name in starts).values()) == {1}
        assert set(Counter(number for number, _ in starts).values()) == {1}
        assert len(set(self.ids.values())) == len(self.ids)


def restore(lab, archive, *options, **more):
    return lab.json("restore", archive, "--no-validate", *options, **more)


def test_a_backup_of_the_last_release_restores_under_a_job(lab, old, tmp_path):
    jobs = Stream(lab)
    jobs.start("long", "-w node1")
    jobs.submit("held", "--hold")
    old("backup", lab.file, "-o", tmp_path / "old.tar.gz")
    lab.reinstall("head1")
    assert restore(lab, tmp_path / "old.tar.gz", "--yes")["entry"] == 2
    lab.as_ada(f"scontrol release {jobs.ids['held']}")
    for name in ("long", "held"):
        jobs.finish(name)
        jobs.await_state(name, "COMPLETED")
    jobs.assert_each_ran_once()
    assert lab.sh("head1", f"sacct -naX -j {jobs.ids['long']} -o account") == "vision"
    lab.assert_in_step()


def test_no_running_job_dies_none_runs_twice_and_no_id_is_used_twice(lab, tmp_path):
    archive = tmp_path / "backup.tar.gz"
    jobs = Stream(lab)
    for name in ("long", "early", "outage"):
        jobs.start(name, "-w node1")
    jobs.start("once", "-w node2 --no-requeue")
    after = f"--dependency=afterok:{jobs.ids['early']}"
    jobs.submit("queued", after)
    jobs.submit("array", f"{after} --array=1-3%1")
    jobs.submit("tomorrow", "--begin=now+1day")
    # The running jobs keep their partition, closed.
    lab.file.write_text(FILE.replace("batch:", "main:"))
    lab.apply("--yes")
    lab.json("backup", "-o", archive)
    assert stat.S_IMODE(archive.stat().st_mode) == 0o600

    for name in ("early", "once", "queued", "array"):
        jobs.finish(name)
    jobs.await_state("array", "COMPLETED")
    jobs.start("brief")
    jobs.finish("brief")
    jobs.start("newer", "-w node2")
    jobs.submit("lost", "--hold")
    last_entry = lab.json("rotate-key")["entry"]
    key = lab.sh("node1", "sha256sum /etc/munge/munge.key")
    lab.reinstall("head1")
    jobs.finish("outage")

    asked = problem(restore(lab, archive, code=2), "confirm")["message"]
    assert f"waits for job {jobs.ids['newer']} on node2" in asked
    assert problem(restore(lab, archive, "--yes", "--wait", "1s", code=1), "jobs-running")
    lab.sh("head1", "test ! -e /var/lib/hpcdeploy; test ! -e /var/spool/slurmctld")
    with lab.started("restore", archive, "--yes", "--no-validate") as restoring:
        restoring.until("Waiting for job")
        jobs.finish("newer")
        assert restoring.end()["entry"] == last_entry + 1

    assert lab.sh("head1", "sha256sum /etc/munge/munge.key") == key
    jobs.start("after")
    assert int(jobs.ids["after"]) > int(jobs.ids["lost"])
    jobs.await_state("outage", "COMPLETED")
    jobs.await_state("long", "RUNNING")
    # Slurm requeues a job that it misses only when the node registers again.
    lab.sh("node1", "sleep 25; systemctl restart slurmd")
    for name in ("after", "long"):
        jobs.finish(name)
        jobs.await_state(name, "COMPLETED")
    jobs.await_state("once", "CANCELLED")
    for name in ("early", "queued", "array"):
        assert lab.sh("head1", f"squeue -h -j {jobs.ids[name]} -o '%T %Q'") == "PENDING 0"
    assert lab.sh("head1", f"squeue -h -j {jobs.ids['tomorrow']} -o %r") == "BeginTime"
    jobs.assert_each_ran_once()

    lab.as_ada(f"scontrol release {jobs.ids['early']}; scancel -u ada")
    lab.wait_until("head1", '[ -z "$(squeue -h)" ]')
    assert "hand-edit" not in str(lab.apply("--yes")["problems"])
    lab.assert_in_step()


@pytest.mark.parametrize("stopped", [False, True])
def test_a_later_drain_and_key_outlast_a_restore_onto_a_controller_in_use(lab, tmp_path, stopped):
    archive = tmp_path / "backup.tar.gz"
    lab.json("backup", "-o", archive)
    lab.sh("head1", "scontrol update NodeName=node2 State=DRAIN Reason=fan")
    lab.json("rotate-key")
    key = lab.sh("head1", "sha256sum /etc/munge/munge.key")
    if stopped:
        lab.sh("head1", "systemctl stop slurmctld slurmdbd")
    assert problem(restore(lab, archive, code=2), "confirm")
    restore(lab, archive, "--yes")
    assert lab.sh("head1", "sinfo -h -n node2 -o '%T %E'") == "drained fan"
    assert lab.sh("head1", "sha256sum /etc/munge/munge.key") == key
    lab.sh("head1", "scontrol update NodeName=node2 State=RESUME")
    lab.assert_in_step()


def test_a_frozen_database_ends_the_backup_and_its_dump(lab, tmp_path):
    signal = "systemctl kill -s {} mariadb".format
    with lab.broken("head1", signal("STOP"), signal("CONT")):
        failed = lab.json("backup", "-o", tmp_path / "backup.tar.gz", code=1)
        assert lab.sh("head1", "pgrep -c mariadb-dump || true") == "0"
    assert "database has not answered" in problem(failed, "backup")["message"]
    assert list(tmp_path.iterdir()) == []
