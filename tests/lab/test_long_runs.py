"""A job saves, is started again, and says what happened."""

import json
import re
from pathlib import Path

import pytest

from tests import containers
from tests.lab.harness import Lab
from tests.lab.jobs import Ada
from tests.lab.night import FILE, TRAIN, back_in_service, repair
from tests.support import hpcdeploy, needs_root

pytestmark = [needs_root, pytest.mark.slow]
QUIET = Path(__file__).with_name("quiet.py").read_text()
# It imports only when it saves, so it then needs files of its image that it has not read yet.
SAVES = """
import os, signal, sys, time
path = f"step{os.environ['RANK']}"
step = int(open(path).read()) if os.path.exists(path) else 0
asked = []
signal.signal(getattr(signal, sys.argv[1]), lambda *_: asked.append(1))
print("starts at step", step, flush=True)
if step:
    sys.exit()
while not asked or not step:
    time.sleep(0.2)
    step += 1
time.sleep(3)
import decimal, sqlite3
open(path, "w").write(str(step))
print("saved step", step, "after signals:", len(asked), flush=True)
"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("night")
    containers.make_base(folder / "base")
    with Lab(folder, FILE) as lab:
        lab.apply("--yes")
        yield lab


@pytest.fixture
def ada(lab, request):
    yield (ada := Ada(lab, request.node.name))
    ada.sh("""squeue -h -o '%i %Z' | grep " $PWD$" | cut -d ' ' -f 1 | xargs -r scancel""")


def preempt(ada, flags):
    ada.submit(f"--env plain --partition urgent {flags} --wait", "true")


def steps(log, what):
    return sorted(map(int, re.findall(rf"{what} step (\d+)", log)))


@pytest.mark.parametrize("reason", ["it was preempted", "its time is up"])
def test_a_job_in_an_image_saves_and_goes_on_from_its_checkpoint(ada, reason):
    limit = "1h" if "preempted" in reason else "2m"
    flags = f"--image plain --nodes 2 --gpus 2 --time {limit} --requeue --name train"
    job, _ = ada.submit(flags, "python", "-c", SAVES, "SIGUSR1")
    ada.until('[ "$(grep -c starts train-*.log)" = 4 ]')
    if "preempted" in reason:
        preempt(ada, "--nodes 4 --gpus 2")
    ada.sh(f"hpcdeploy job wait {job}")
    log = ada.sh("cat train-*.log")
    assert steps(log, "starts at") == [0, 0, 0, 0, *steps(log, "saved")], log
    assert (log.count("after signals: 1\n"), f"because {reason}" in log) == (4, True), log


def test_an_image_outlives_sigterm_to_all_its_processes_and_leaves_none(ada, lab):
    flags = "--image plain --hosts node1 --gpus 2 --name train"
    job, _ = ada.submit(flags, "python", "-c", SAVES, "SIGTERM")
    ada.until('[ "$(grep -c starts train-*.log)" = 2 ]')
    ada.sh(f"hpcdeploy job cancel {job}")
    ada.until('[ "$(grep -c saved train-*.log)" = 2 ]')
    lab.wait_until("node1", "! pgrep -u ada >/dev/null")


def test_a_plain_script_that_is_preempted_runs_again_only_once(ada, lab):
    change = "scontrol update PartitionName=batch GraceTime={}"
    with lab.broken("head1", change.format(25), change.format(175)):
        script = "echo ran >> runs; [ -e go ] || sleep 600"
        job = ada.sh(f"sbatch --parsable -w node1 --exclusive --wrap '{script}'")
        ada.until("[ -e runs ]")
        preempt(ada, "--hosts node1")
    ada.sh(f"touch go; scontrol update JobId={job} StartTime=now; hpcdeploy job wait {job}")
    assert ada.sh("cat runs").split() == ["ran", "ran"]


def asked(ada, what, job):
    return json.loads(ada.sh(f"hpcdeploy job {what} {job} --json"))


def quiet(ada, kind, flags="--env torch --nodes 3 --gpus 1", start=("python",)):
    ada.sh("cat > quiet.py", input=QUIET)
    job, _ = ada.submit(f"{flags} --name train", *start, "quiet.py", kind)
    ada.until("grep -qs 'step 2' train-*.log")
    return job


def line_of(kind):
    (number,) = [n for n, line in enumerate(QUIET.splitlines(), 1) if line.endswith(f"# {kind}")]
    return f"quiet.py:{number}"


# The image's own Python, with the environment's PyTorch.
LIB = "/apps/hpcdeploy/envs/torch/current/lib"
IN_IMAGE = ("env", f"PYTHONPATH={LIB}/python3.13/site-packages", f"LD_LIBRARY_PATH={LIB}")


@pytest.mark.parametrize(
    ("kind", "flags", "start"),
    [
        ("deadlock", "--image plain --nodes 3 --gpus 1", (*IN_IMAGE, "python")),
        ("loader", "--env torch --nodes 3 --gpus 1", ("python",)),
        ("mismatch", "--env torch --nodes 2 --gpus 2", ("torchrun",)),
        ("stopped", "--env torch --nodes 3 --gpus 1", ("python",)),
        ("spin", "--env torch --nodes 2 --gpus 1", ("python",)),
    ],
)
def test_a_hang_is_named_with_its_rank_host_and_line(ada, kind, flags, start):
    job = quiet(ada, kind, flags, start)
    hosts = ada.sh(f"scontrol show hostnames $(squeue -h -j {job} -o %N)").split()
    said = asked(ada, "why", job)
    expected = ("hang", 1, hosts[0 if "torchrun" in start else 1], line_of(kind))
    assert (said["cause"], said["rank"], said["host"], said["where"]) == expected, said


def test_a_hang_is_named_though_the_login_hosts_srun_cannot_reach_the_nodes(ada):
    job = quiet(ada, "deadlock", "--env torch --nodes 2 --gpus 1")
    ada.sh("mkdir bin; ln -s /bin/false bin/srun")
    said = json.loads(ada.sh(f"PATH=$PWD/bin:$PATH hpcdeploy job why {job} --json"))
    assert (said["cause"], said["where"]) == ("hang", line_of("deadlock")), said


@pytest.mark.parametrize("kind", ["checkpoint", "build", "score"])
def test_long_work_on_one_rank_is_left_alone(ada, kind):
    job = quiet(ada, kind, "--env torch --nodes 2 --gpus 1 --requeue --stall 10s")
    said = asked(ada, "why", job)
    assert (said["cause"], "rank 1 on" in said["message"]) == ("running", True), str(said)
    # Long enough for the job to have looked for itself, twice.
    ada.sh(f"sleep 30; touch go; hpcdeploy job wait {job}")
    assert "hpcdeploy" not in ada.sh("cat train-*.log")


def test_a_rank_that_is_steadily_last_is_named(ada):
    said = asked(ada, "why", quiet(ada, "slow"))
    assert (said["cause"], said["rank"], said["where"]) == ("slow-rank", 1, line_of("slow")), said


def test_without_stall_a_hang_and_idle_gpus_are_only_reported(ada, lab):
    ada.sh("cat > quiet.py", input=QUIET)
    flags = "--env torch --nodes 2 --gpus 1 --requeue --name train --directive=--comment=mine"
    script = ada.sh(f"hpcdeploy submit {flags} --dry-run -- python quiet.py deadlock")
    sooner = script.replace(" watch ", " watch --quiet-seconds 20 --idle-seconds 20 ")
    job = ada.sh("sbatch --parsable", input=sooner)
    ada.until("grep -qs 'left 2 GPUs idle' train-*.log")
    ada.until("[ -s train-*.stacks ]")
    assert f"is stuck at {line_of('deadlock')}" in ada.sh("cat train-*.log")
    assert ada.sh(f"squeue -h -j {job} -O State:0,RestartCnt:0,Comment:4") == "RUNNING0mine"
    (idle,) = lab.json("status", code=None)["idle_gpus"]
    assert idle == {"job": job, "user": "ada", "gpus": 2}


def test_a_jobs_own_error_is_not_retried(ada):
    flags = "--env plain --nodes 2 --requeue --stall 10s --wait"
    job, log = ada.submit(flags, "python", "-c", "open('absent')", code=1)
    assert ("starts again" in log, asked(ada, "stats", job)["restarts"]) == (False, 0)
    assert "FileNotFoundError" in asked(ada, "why", job)["remedy"]


def test_three_restarts_with_no_progress_end_a_job(ada):
    program = "import signal; print('step 1'); signal.pause()"
    job, log = ada.submit(
        "--env plain --cpus 1 --requeue --stall 10s --wait", "python", "-c", program, code=1
    )
    said = asked(ada, "why", job)
    assert (log.count("step 1"), said["cause"], len(said["restarts"])) == (4, "hang", 3), log
    assert "3 restarts have brought no progress" in said["message"]


@pytest.mark.parametrize("occasion", ["time", "preemption"])
def test_an_error_in_the_handler_that_saves_is_not_retried(ada, occasion):
    program = (
        "import signal, time; signal.signal(signal.SIGUSR1, lambda *_: open('absent')); "
        "print('step 1', flush=True); time.sleep(600)"
    )
    limit = "2m" if occasion == "time" else "1h"
    flags = f"--env plain --hosts node1 --gpus 2 --time {limit} --requeue --name train"
    job, _ = ada.submit(flags, "python", "-c", program)
    ada.until("grep -qs 'step 1' train-*.log")
    if occasion == "preemption":
        preempt(ada, "--hosts node1 --gpus 2")
    ada.sh(f"hpcdeploy job wait {job}", code=None)
    said = asked(ada, "why", job)
    assert (said["state"], said["restarts"]) == ("ended", []), said
    assert ("told to save" in said["message"], "FileNotFoundError" in said["remedy"]) == (
        True,
        True,
    )


TICKS = 'while :; do echo "step $((++n)) on $SLURMD_NODENAME run ${SLURM_RESTART_COUNT:-0}"; sleep 1; done'


def ticking(ada, nodes):
    """A job that asks to be restarted, and its hosts."""
    flags = f"--env plain --nodes {nodes} --gpus 1 --cpus 1 --requeue --name train"
    job, _ = ada.submit(flags, "bash", "-c", TICKS)
    ada.until("grep -qs 'step 4' train-*.log")
    return job, ada.sh(f"scontrol show hostnames $(squeue -h -j {job} -o %N)").split()


def neighbour(ada, host):
    """A job that is lost if its node is set down."""
    job = ada.sh(f"sbatch --parsable --no-requeue -w {host} --wrap 'touch began; sleep 3000'")
    ada.until("[ -e began ]")
    return job


def states(ada, *jobs):
    return [ada.sh(f"squeue -h -t all -j {job} -O State:0,RestartCnt:0") for job in jobs]


@pytest.mark.parametrize(("nodes", "place"), [(1, 0), (2, 1)])
def test_a_job_leaves_a_dead_node_that_has_another_job(ada, lab, nodes, place):
    job, hosts = ticking(ada, nodes)
    dead = hosts[place]
    other = neighbour(ada, dead)
    hpcdeploy("lab", "fault", lab.file, "host-dead", dead)
    try:
        # Slurm alone takes over seven minutes.
        lab.wait_until("head1", f"grep -q 'step 20 .* run 1' ~ada/{ada.folder}/train-*.log", 200)
        assert states(ada, job, other) == ["RUNNING1", "NODE_FAIL0"]
        (restart,) = asked(ada, "why", job)["restarts"]
        assert (restart["cause"], restart["host"]) == ("node", dead)
    finally:
        repair(lab, "host-dead", dead)


@pytest.mark.parametrize("trouble", ["a frozen node", "the node's cable", "the controller's cable"])
def test_a_node_that_may_live_keeps_its_jobs(ada, lab, trouble):
    job, (host,) = ticking(ada, 1)
    other = neighbour(ada, host)
    began = lab.sh("head1", "date +%s")
    if trouble == "a frozen node":
        hpcdeploy("lab", "fault", lab.file, "host-frozen", host)
        lab.sh("head1", "sleep 55")
        hpcdeploy("lab", "fault", lab.file, "host-frozen", host, "--clear")
    else:
        port = host if "node" in trouble else "head1"
        with lab.broken("switch", f"ip link set {port} down", f"ip link set {port} up"):
            lab.sh("head1", "sleep 55")
        journal = lab.sh("head1", f"journalctl -t hpcdeploy --since @{began}")
        assert ("still writes" if port == host else "Too few nodes answer") in journal
    assert states(ada, job, other) == ["RUNNING0", "RUNNING0"]


def test_a_job_starts_on_a_node_that_still_has_the_files_of_its_steps(ada, lab):
    job = ada.sh("sbatch --parsable --hold -w node4 --wrap 'srun touch ran'")
    left = f"pmix.{job}.0 /tmp/spmix_appdir_2001_{job}.0"
    lab.sh("node4", f"cd /var/spool/slurmd; touch stepd.slurm.pmix.{job}.0; mkdir {left}")
    ada.sh(f"scontrol release {job}; hpcdeploy job wait {job}; ls ran")


def test_a_job_comes_back_to_the_node_that_died_under_it(ada, lab):
    flags = "--env plain --nodes 2 --hosts node[1-2] --gpus 1 --cpus 1 --requeue --name train"
    job, _ = ada.submit(flags, "bash", "-c", TICKS)
    ada.until("grep -qs 'step 4 on node2' train-*.log")
    hpcdeploy("lab", "fault", lab.file, "host-dead", "node2")
    try:
        lab.wait_until("head1", f"squeue -h -j {job} -o %T | grep -q PENDING", 200)
    finally:
        repair(lab, "host-dead", "node2")
    ada.until("grep -q 'step 4 on node2 run 1' train-*.log")
    # slurmd makes this step only where it runs the prolog.
    lab.sh("node2", f"journalctl -b | grep -qF '[{job}.extern]'")


def test_a_run_that_is_cut_off_ends_before_the_next_one_begins(ada, lab):
    job, (host,) = ticking(ada, 1)
    with lab.broken("switch", f"ip link set {host} down", f"ip link set {host} up"):
        # As Slurm does after its timeout.
        lab.sh("head1", f"scontrol update NodeName={host} State=DOWN Reason='Not responding'")
        ada.until(f"scontrol update JobId={job} StartTime=now; grep -q 'run 1' train-*.log")
        lab.wait_until(host, "! pgrep -u ada >/dev/null")
    # Slurm asks a node that is down only twice an hour.
    lab.sh(host, "systemctl restart slurmd")
    back_in_service(lab, host)
    ada.until("grep -q 'step 40 .* run 1' train-*.log")
    runs = re.findall(r"run (\d)$", ada.sh("cat train-*.log"), re.MULTILINE)
    assert (runs, states(ada, job)) == (sorted(runs), ["RUNNING1"])


def test_a_launcher_that_starts_under_each_rank_stops_the_job(ada):
    ada.sh("echo 'import time; time.sleep(600)' > world.py")
    program = "import os; os.system('torchrun --standalone world.py')"
    job, _ = ada.submit("--env torch --gpus 2 --wait", "python", "-c", program, code=1)
    assert asked(ada, "why", job)["cause"] == "launcher"


def test_a_venv_on_top_of_an_environment_has_its_packages(ada):
    ada.sh("module load plain; python -m venv --system-site-packages --without-pip venv")
    ada.sh("echo 'print(42)' > $(echo venv/lib/python3.*/site-packages)/mine.py")
    before = "module load plain; . venv/bin/activate;"
    assert ada.submit("--env plain --wait", "python", "-c", "import mine", before=before)[1] == "42"


def test_a_training_survives_four_faults_and_ends_as_an_undisturbed_one(ada, lab):
    """It leaves two nodes out of service, so it comes last."""
    flags = "--env torch --nodes 2 --gpus 1 --requeue --stall 30s --name train"
    ada.sh("cat > train.py", input=TRAIN)
    _, undisturbed = ada.submit(f"{flags} --wait", "python", "train.py", "600")
    ada.sh("rm checkpoint train-*.log; touch slow")
    job, _ = ada.submit(flags, "python", "train.py", "600")

    def hosts_once_it_trains(run):
        since = f"sed '0,/^hpcdeploy: restart {run},/d'" if run else "cat"
        if run:
            ada.until("grep -q 'starts again' train-*.log")
            ada.until(f"[ $(grep -c 'starts again' train-*.log) = {run} ]")
        ada.until(f"[ $({since} train-*.log | grep -c ^step) -ge 12 ]")
        return ada.sh(f"scontrol show hostnames $(squeue -h -j {job} -o %N)").split()

    # The first host also has the job's script.
    dead = hosts_once_it_trains(0)[0]
    hpcdeploy("lab", "fault", lab.file, "host-dead", dead)
    faulty = hosts_once_it_trains(1)[1]
    hpcdeploy("lab", "fault", lab.file, "gpu-ecc", faulty)
    hung = hosts_once_it_trains(2)[1]
    ada.sh("touch hang")
    preempted = hosts_once_it_trains(3)[0]
    preempt(ada, f"--hosts {preempted} --gpus 2")
    hosts_once_it_trains(4)
    ada.sh(f"rm slow; hpcdeploy job wait {job}")

    last = re.compile(r"step 600 loss (\S+)")
    assert last.findall(ada.sh("cat train-*.log")) == last.findall(undisturbed) != []
    assert [(one["cause"], one["host"]) for one in asked(ada, "why", job)["restarts"]] == [
        ("node", dead),
        ("node", faulty),
        ("hang", hung),
        ("preempted", preempted),
    ]
    stats = asked(ada, "stats", job)
    assert (stats["restarts"], stats["lost_seconds"] > 30, stats["gpu_use"]) == (4, True, 0)
    assert (stats["memory"] > 10**8, 0 < stats["cpu_use"] <= 1) == (True, True), stats
    tested = (
        f"node = json.load(open('/var/lib/hpcdeploy/night/nodes.json'))['nodes']['{hung}']; "
        "exit(not 0 < node['suspected'] < node['load']['at'])"
    )
    lab.wait_until("head1", f'python3 -c "import json; {tested}"')
