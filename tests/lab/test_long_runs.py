"""A job saves, is started again, and says what happened."""

import re

import pytest

from tests import containers
from tests.lab.harness import Lab
from tests.lab.jobs import Ada
from tests.lab.night import FILE
from tests.support import needs_root

pytestmark = [needs_root, pytest.mark.slow]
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
    yield Ada(lab, request.node.name)
    lab.sh("head1", "scancel -u ada")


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
        preempt(ada, "--nodes 3 --gpus 2")
    ada.sh(f"hpcdeploy job wait {job}")
    log = ada.sh("cat train-*.log")
    assert steps(log, "starts at") == [0, 0, 0, 0, *steps(log, "saved")], log
    assert (log.count("after signals: 1\n"), f"{reason}, so the job starts" in log) == (4, True), (
        log
    )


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
