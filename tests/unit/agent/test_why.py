"""Why a job died or waits, and when it is started again."""

from pathlib import Path

import pytest

from hpcdeploy.agent.jobs import errors, why
from hpcdeploy.agent.schedulers import slurm
from hpcdeploy.agent.schedulers.interface import Cause, JobFacts, Shape, Status
from hpcdeploy.agent.watch import record
from hpcdeploy.agent.watch.meter import read_gpus
from hpcdeploy.agent.watch.output import Output, step_in
from hpcdeploy.agent.watch.record import Record, Run
from hpcdeploy.agent.watch.totals import Totals
from hpcdeploy.base.problems import BadInput

FAILED = Status("ended", 1)
ENDED = "hpcdeploy: rank {} on gpu01 ended with exit code {}.\n"
HANG = Cause("hang", "because it hung", "")
PREEMPTED = Cause("preempted", "because it was preempted on n1", "", host="n1")


def traceback(error, prefix=""):
    lines = ["Traceback (most recent call last):", '  File "a.py", line 1', "    step()", error]
    return "".join(f"{prefix}{line}\n" for line in lines)


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("name", "cause", "rank", "words"),
    [
        ("ecc-under-frames", "gpu", 12, "uncorrectable ECC error"),
        ("memlock", "memlock", 0, "locked memory"),
        ("map-count", "map-count", 0, "vm.max_map_count"),
        ("disk-quota", "disk-quota", 0, "quota"),
        ("fabric-error", "fabric", 9, "peer 198.51.100.7, through the adapter mlx5_3"),
        ("timeout-then-1eb", "nccl-timeout", 0, "timed out"),
        ("survived-oom", "rank", 0, "FileNotFoundError"),
        ("nccl-gpu-memory", "cuda-memory", 3, "GPU ran out of memory"),
    ],
)
def test_the_cause_is_the_error_that_ended_the_first_rank(name, cause, rank, words, ending):
    log = Path(__file__).with_name("logs").joinpath(f"{name}.log").read_text()
    found = errors.in_log(1, log.replace("\n", ending))
    assert (found.cause, found.rank) == (cause, rank)
    assert words in found.because + found.remedy


@pytest.mark.parametrize(
    ("log", "cause", "words"),
    [
        (
            traceback("CUDA out of memory. Tried") + "step 1\n" * 20 + ENDED.format(0, 1),
            "rank",
            "step 1",
        ),
        (traceback("CUDA out of memory. Tried") + ENDED.format(0, 137), "rank", "code 137"),
        ("WARNING: CUDA out of memory. Skipping\n" + ENDED.format(0, 1), "rank", "WARNING"),
        (traceback("OSError: [Errno 12] Cannot allocate memory"), "exit", "Errno 12"),
        (traceback("MemoryError") + ENDED.format(0, 1), "memory", "RAM"),
        (ENDED.format(0, 137) + "slurmstepd: error: Detected 1 oom_kill event in", "memory", "RAM"),
        (traceback("KeyError: 1").replace("step()", "except MemoryError:"), "exit", "KeyError"),
        (
            traceback("KeyError: 'x'", "[rank2]: ")
            + traceback("RuntimeError: Connection closed by peer", "[rank0]: ")
            + ENDED.format(0, 1)
            + ENDED.format(2, 1),
            "rank",
            "rank 2 on gpu01",
        ),
        ("", "exit", "printed nothing"),
    ],
)
def test_a_cause_that_is_not_sure_is_not_stated(log, cause, words):
    found = errors.in_log(1, log)
    assert (found.cause, words in found.because + found.remedy) == (cause, True), found


@pytest.mark.parametrize(
    ("said", "code", "quoted"),
    [
        ("exec: pyhton: not found", 127, "pyhton: not found"),
        ("/home/ada/run.sh: Permission denied", 126, "/home/ada/run.sh: Permission denied"),
    ],
)
def test_a_command_that_could_not_start_is_quoted(said, code, quoted):
    found = errors.in_log(code, f"environment: line 24: {said}\n{ENDED.format(0, code)}")
    assert found.remedy == f"Its last lines:\n    {quoted}"


def test_a_signal_is_named_and_the_shells_notice_of_it_is_not_quoted():
    notice = "environment: line 9:  4711 Segmentation fault      ( trap - INT QUIT; rank ) 0<&0\n"
    found = errors.in_log(139, f"step 1\n{notice}{ENDED.format(0, 139)}")
    assert found.because.endswith("exit code 139, as after a segmentation fault")
    assert found.remedy == "Its last lines:\n    step 1"


def test_a_job_that_saved_and_left_when_its_time_was_up_may_be_unfinished():
    log = "hpcdeploy: its time is up. The ranks get SIGUSR1, and 30 s to save.\nsaved\n"
    assert "may be unfinished" in why.explain(Status("ended", 0), JobFacts(), log).remedy
    assert not why.explain(Status("ended", 0), JobFacts(), "done\n").remedy


@pytest.mark.parametrize(
    ("folder", "extra", "output"),
    [("top 5%j", (), "top 5%%j/run-%j.log"), ("top 5%j", ("-o own",), None), ("plain", (), None)],
)
def test_a_folders_name_is_no_pattern_for_the_log(tmp_path, monkeypatch, folder, extra, output):
    (tmp_path / folder).mkdir()
    monkeypatch.chdir(tmp_path / folder)
    shape = Shape("run", "batch", 1, 0, 1, ("n1",), extra=extra)
    assert slurm._output_here(shape) == ([f"--output={tmp_path}/{output}"] if output else [])


def test_a_disk_that_jobs_fill_is_not_called_the_nodes_fault():
    found = why.explain(FAILED, JobFacts(node_fault="n1: host.disk: /tmp is full."), "")
    assert (found.cause, found.host, "not your" in found.remedy) == ("disk", "n1", False)


def test_a_fault_that_drained_nothing_is_still_told():
    fault = Cause("node", "because its node had a fault", "", host="n1")
    ended = Record("1", [Run(0, "n1", 0, 0, ending=fault)])
    assert why.explain(FAILED, JobFacts(), "", ended) == fault
    doubted = Record("1", [Run(0, "n1", 0, 0, doubts=["n1: gpu.throttle: It is hot"])])
    assert "It is hot" in why.explain(FAILED, JobFacts(), "", doubted).remedy


def test_a_job_that_waits_again_says_what_ended_its_last_run():
    facts = JobFacts(cause=Cause("begin-time", "for its earliest start", "Wait."), restarts=1)
    runs = Record("1", [Run(0, "n1", 0, 0, ending=PREEMPTED)])
    found = why.explain(Status("queued"), facts, "", runs)
    said = "Job 1 waits to start again, because it was preempted on n1."
    assert (why.sentence("1", Status("queued"), found), found.host) == (said, "n1")
    assert why.explain(Status("running"), JobFacts(restarts=1), "", runs) == why.RUNNING


def runs(*spans, ending=HANG):
    return Record(
        "1",
        [
            Run(n, "n1", 0, 0, first_step=[0, first], last_step=[0, last], ending=ending)
            for n, (first, last) in enumerate(spans)
        ],
    )


def test_three_restarts_with_no_progress_are_the_last():
    assert not runs(*[(1, 5)] * 3).why_not_again()
    assert "no progress" in runs(*[(1, 5)] * 4).why_not_again()
    assert not runs((1, 5), (1, 5), (1, 5), (1, 6), (1, 6)).why_not_again()
    assert not runs((1, 900), (1, 5), (5, 9), (9, 13), (13, 17)).why_not_again()
    assert not runs(*[(1, 5)] * 9, ending=PREEMPTED).why_not_again()


@pytest.mark.parametrize(
    ("line", "step"),
    [
        ("step 410 loss 2.31", [0, 410]),
        ("Epoch 3: 12%|#  | 120/1000 [00:01<00:09]", [3, 120]),
        ("{'loss': 2.1, 'global_step': 77}", [0, 77]),
        ("iter=12, time per step: 0.25", [0, 12]),
        ("batch_size=32 max_steps=1000", None),
    ],
)
def test_a_step_is_read_from_the_usual_lines(line, step):
    assert step_in(line) == step


def test_time_is_lost_until_the_next_run_has_got_as_far(tmp_path):
    log = tmp_path / "log"
    before = Run(0, "n1", 0, 0, last_output=100, last_step=[0, 50], ending=HANG, ended=400)
    after = Run(1, "n1", 420, 0)
    output = Output(str(log), after, [before])
    for now, text in ((425, "hpcdeploy: step 99\n"), (430, "step 41\n"), (450, "step 50\n")):
        with log.open("a") as file:
            file.write(text)
        output.read(now)
    assert (after.first_step, Record("1", [before, after]).lost_seconds(None)) == ([0, 41], 350)


def test_a_record_is_read_back_and_a_damaged_or_foreign_one_is_empty(tmp_path):
    log, kept = str(tmp_path / "a.log"), runs((1, 5))
    record.write(log, kept)
    assert (record.read(log, "1"), record.read(log, "2").runs) == (kept, [])
    for damage in ("", "[]", '{"format": 1, "job": "1", "runs": [{}]}'):
        (tmp_path / ".a.log.json").write_text(damage)
        assert not record.read(log, "1").runs
    (tmp_path / ".a.log.json").write_text('{"format": 2}')
    with pytest.raises(BadInput):
        record.read(log, "1")


def test_only_a_gpu_that_was_unused_in_every_reading_is_idle():
    totals = Totals(run := Run(0, "n1", 0, 0))
    for now, use in ((0, 0), (1800, 50), (3600, 0)):
        listing = f"0, a, 99, 1\n1, b, 0, 2048\n2, c, {use}, 5\n3, d, [N/A], 5"
        reading = {"cpu_seconds": now, "cpu_capacity": 4 * now, "memory": 1, "written": 0}
        totals.add("n1", {**reading, "gpus": read_gpus(listing, ["1", "2", "3"])}, now)
    assert (totals.idle_gpus(3600), run.usage.gpu_memory) == (["n1"], 2**31)
    assert (run.usage.gpu_use, run.usage.cpu_seconds / run.usage.cpu_capacity) == (0.5, 0.25)


def test_a_rank_is_not_blamed_when_slurm_could_not_start_another():
    log = (
        "srun: StepId=4.1 aborted before step completely launched.\n"
        "srun: error: task 1 launch failed: Unspecified error\n"
        "environment: line 31:   513 Killed                  ( trap - INT QUIT; rank ) 0<&0\n"
    )
    found = errors.in_log(1, log + ENDED.format(0, 137))
    assert (found.because, found.rank) == ("because Slurm could not start its task 1", None)
    assert errors.in_log(1, log + "step\n" * 20 + ENDED.format(0, 137)).rank == 0
    assert errors.in_log(1, log + traceback("KeyError") + ENDED.format(0, 1)).rank == 0
