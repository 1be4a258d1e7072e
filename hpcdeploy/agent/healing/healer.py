"""Acts on the nodes' reports. A timer runs it on the controller, and it ends at once."""

from __future__ import annotations

import json
import shlex
import traceback

from hpcdeploy.agent.healing import load_tests, power_cycles
from hpcdeploy.agent.healing.controller import Controller, Settled
from hpcdeploy.agent.healing.machine import ThisHost
from hpcdeploy.agent.healing.rules import HEALTH_CHECK, Place
from hpcdeploy.agent.probe.command import Run
from hpcdeploy.agent.schedulers.interface import SchedulerError
from hpcdeploy.agent.schedulers.slurm_listing import rows, short_format

UNIT = "hpcdeploy-heal"
# Many times its tick.
_STALE_SECONDS = 120
_FIELDS = short_format("%i", "%j", "%u", "%T", "%P", "%r")
_QUEUE = Run(f"squeue --all --noheader --format '{_FIELDS}'", seconds=30)


def main(place: Place, host: ThisHost | None = None) -> int:
    """It ends well whatever happens, since a failed unit would make the host look broken."""
    host = host or ThisHost()
    try:
        trouble = _heal(Controller(place, host))
    except SchedulerError as error:
        trouble = f"Slurm does not answer: {error}"
    except Exception as error:
        host.log(traceback.format_exc())
        trouble = str(error) or repr(error)
    if trouble:
        host.log(f"Healing fails: {trouble}")
    host.write(place.pulse, json.dumps({"at": host.now(), "trouble": trouble}), durable=False)
    return 0


def _heal(controller: Controller) -> str:
    with controller.locked():
        settled = controller.settle()
        if settled.rules.load_tested:
            _test_idle_nodes(controller, settled)
    if settled.unwritten:
        return f"cannot write {settled.unwritten}"
    # One in each run, which has a time limit.
    for name in settled.maybe_frozen[:1]:
        power_cycles.try_on(controller, name, settled.records)
    return f"cannot {settled.refused[0].text}" if settled.refused else ""


def _test_idle_nodes(controller: Controller, settled: Settled) -> None:
    host = controller.host
    records = settled.records
    due = load_tests.due(settled.rules, records, controller.nodes, settled.now)
    jobs = load_tests.Jobs()
    if due or load_tests.may_be_running(records, settled.now):
        queue = [load_tests.QueuedJob(*row) for row in rows(host.run(_QUEUE), 6)]
        startable = [] if settled.run_is_alive else due
        jobs = load_tests.schedule(settled.rules, startable, controller.nodes, queue)
    if jobs.cancel:
        host.run(Run(shlex.join(["scancel", "--quiet", *jobs.cancel])))
    for name in jobs.start:
        records[name].load_started = settled.now
    if not controller.write(records, settled):
        return
    for name, partition in jobs.start.items():
        try:
            host.run(_submission(name, partition, controller.nodes[name].gpus))
        except SchedulerError as error:
            host.log(f"Slurm refuses the load test of {name}: {error}")
            records[name].load_refused = str(error)
        else:
            records[name].load_refused = ""
    controller.write(records, settled)


def _submission(name: str, partition: str, gpus: int) -> Run:
    options = {
        "job-name": load_tests.JOB_NAME,
        "partition": partition,
        "nodelist": name,
        "gres": f"gpu:{gpus}",
        "mem": 0,
        "time": load_tests.MINUTES,
        "nice": 1_000_000,
        "chdir": "/",
        "output": "/dev/null",
        "wrap": f"exec {HEALTH_CHECK} load-test",
    }
    words = [f"--{key}={value}" for key, value in options.items()]
    return Run(shlex.join(["sbatch", "--quiet", "--exclusive", "--no-requeue", *words]))


def trouble(place: Place, host: ThisHost) -> str:
    """Why the healer does not do its work. Empty if it does."""
    if not host.is_active(f"{UNIT}.timer"):
        return f"{UNIT}.timer is not running"
    if not (text := host.read(place.pulse)):
        return "it has not run since the boot" if host.uptime() > _STALE_SECONDS else ""
    pulse = json.loads(text)
    if (age := host.now() - pulse["at"]) > _STALE_SECONDS:
        return f"it has not run for {age // 60:.0f} minutes"
    return str(pulse["trouble"])
