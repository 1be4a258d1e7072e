"""Takes one host through the phases of an upgrade, or back.

A phase is written down before it begins, and can be run again from its start.
"""

from __future__ import annotations

import os
import shlex
import shutil
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from hpcdeploy.agent.probe.command import Run
from hpcdeploy.agent.slurm_upgrade.order import (
    PHASES,
    PUT_BACK,
    UNDONE,
    Daemon,
    Order,
    Progress,
    read_progress,
)
from hpcdeploy.agent.slurm_upgrade.packages import MANAGERS, UpgradeError, run
from hpcdeploy.agent.slurm_upgrade.rehearsal import choose

_DROP_IN = "/etc/systemd/system/{}.service.d/zz-hpcdeploy-upgrade.conf"
_NEVER = (
    "# hpcdeploy is upgrading Slurm. `apply` goes on with that.\n[Unit]\nConditionPathExists=!/\n"
)


def _sh(script: str) -> str:
    return run("bash", "-eo", "pipefail", "-c", script)


class Units:
    """systemd, as far as an upgrade needs it."""

    def is_active(self, unit: str) -> bool:
        return not Run(f"systemctl is-active -q {unit}").answer().code

    def block(self, units: Iterable[str]) -> None:
        """Neither a package's script nor a reboot can then start them out of turn."""
        for unit in units:
            path = Path(_DROP_IN.format(unit))
            path.parent.mkdir(exist_ok=True)
            path.write_text(_NEVER)
        run("systemctl", "daemon-reload")

    def unblock(self, units: Iterable[str]) -> None:
        for unit in units:
            Path(_DROP_IN.format(unit)).unlink(missing_ok=True)
        run("systemctl", "daemon-reload")

    def stop(self, daemon: Daemon) -> None:
        if daemon.before and self.is_active(daemon.unit):
            run("sh", "-ec", daemon.before)
        run("systemctl", "stop", daemon.unit)

    def start(self, daemon: Daemon, again: bool = False) -> None:
        self.unblock([daemon.unit])
        began = time.time()
        Run(f"systemctl reset-failed {daemon.unit}").answer()
        Run(f"systemctl {'restart' if again else 'start'} {daemon.unit}", 600).answer()
        last_busy = began
        while Run(daemon.ready, 60).answer().code:
            if not self.is_active(daemon.unit):
                raise UpgradeError(f"{daemon.unit} stopped: {_last_error(daemon.unit, began)}")
            if not Run(daemon.busy, 60).answer().code:
                last_busy = time.time()
            elif time.time() > last_busy + daemon.seconds:
                said = _last_error(daemon.unit, began)
                raise UpgradeError(f"{daemon.unit} gave no answer in {daemon.seconds} s: {said}")
            time.sleep(1)
        if daemon.after:
            run("sh", "-ec", daemon.after)


def _last_error(unit: str, since: float) -> str:
    log = Run(f"journalctl -u {unit} -o cat --since=@{int(since)}").answer().out.splitlines()
    for sign in ("fatal", "error", ""):
        if lines := [line for line in log if sign in line]:
            return lines[-1].rstrip(".")
    return "it logged nothing"


class HostUpgrade:
    def __init__(self, order: Order, progress: Progress, units: Units) -> None:
        self._order = order
        self._progress = progress
        self._units = units
        self._manager = MANAGERS[order.installer]
        self._old = Path(order.folder, "old")
        self._new = Path(order.folder, "new")
        self._state_copy = Path(order.folder, f"state-{progress.old}.tar")
        own_database = [order.database.daemon] if order.database else []
        self._daemons = [*own_database, *order.daemons]
        self._waiting = [daemon for daemon in self._daemons if daemon.waits]

    def _enter(self, phase: str) -> None:
        self._progress.phase = phase
        self._progress.save(self._order.folder)

    def go_on(self, until: str) -> None:
        """Up to the start of that phase."""
        steps = {
            "fetch": self._fetch,
            "dump": self._dump,
            "stop": self._stop,
            "install": self._install,
            "convert": self._convert,
            "start": self._start,
        }
        progress = self._progress
        progress.error = ""
        try:
            while PHASES.index(progress.phase) < PHASES.index(until):
                steps[progress.phase]()
                following = PHASES[PHASES.index(progress.phase) + 1]
                if following == PHASES[-1]:
                    self._finish()
                else:
                    self._enter(following)
        except Exception as error:
            progress.error = str(error) or type(error).__name__
            if self._order.is_standby and progress.phase == "install":
                progress.save(self._order.folder)
            else:
                self.go_back()

    def _fetch(self) -> None:
        order = self._order
        for folder in (self._old, self._new):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
        with tempfile.TemporaryDirectory(prefix="hpcdeploy-") as lists:
            manager = self._manager(Path(lists), {})
            choice = choose(manager, order)
            manager.download(choice.new, self._new)
            manager.keep(choice.replaced, self._old)
        paths = map(manager.paths, self._new.iterdir())
        if order.needs_pmix and not any("/mpi_pmix" in listed for listed in paths):
            raise UpgradeError(
                "the new Slurm has no PMIx; set MpiDefault to none under scheduler.settings"
            )
        self._progress.had = manager.family(order.client)
        self._progress.held = [name for name in manager.held() if name in choice.new]
        os.sync()

    def _dump(self) -> None:
        """The old controller goes on meanwhile, and queues its records."""
        if database := self._order.database:
            self._units.block([database.daemon.unit])
            self._units.stop(database.daemon)
            _write(f"{database.dump} | gzip", database.dump_file)

    def _stop(self) -> None:
        self._stop_daemons()
        if self._order.state:
            _write(self._in_state("tar -cf - ."), str(self._state_copy))
            self._progress.state_digest = self._state_digest()

    def _stop_daemons(self) -> None:
        self._units.block(daemon.unit for daemon in self._waiting)
        for daemon in self._waiting:
            self._units.stop(daemon)

    def _in_state(self, script: str) -> str:
        """As the folder's owner, since shared storage squashes root."""
        folder = shlex.quote(self._order.state)
        inner = shlex.quote(f"cd {folder}; {script}")
        return f'runuser -u "$(stat -Lc %U {folder})" -- sh -ec {inner}'

    def _state_digest(self) -> str:
        return _sh(self._in_state("cat job_state node_state 2>&1 | sha256sum"))

    def _install(self) -> None:
        self._install_files(self._new, [])

    def _install_files(self, folder: Path, remove: list[str]) -> None:
        self._manager.install_files(sorted(folder.iterdir()), remove)
        if self._progress.held:
            self._manager.hold(self._progress.held)

    def _convert(self) -> None:
        if self._order.state:
            # Every command reads slurm.conf first, and stops at a mistake. This needs no daemon.
            run("scontrol", "show", "hostnames", "none")
        if database := self._order.database:
            self._units.start(database.daemon)

    def _start(self) -> None:
        for daemon in self._order.daemons:
            self._units.start(daemon, again=not daemon.waits)

    def _finish(self) -> None:
        progress = self._progress
        self._units.unblock(daemon.unit for daemon in self._waiting)
        if database := self._order.database:
            Path(database.release_file).write_text(f"{progress.new}\n")
        progress.upgraded_at = time.time()
        progress.upgraded_from = progress.old
        self._enter(PHASES[-1])
        self._remove_packages()

    def _remove_packages(self) -> None:
        for folder in (self._old, self._new):
            shutil.rmtree(folder, ignore_errors=True)

    def _is_past_return(self) -> bool:
        """A controller that runs, or has saved its state, may have started jobs."""
        if self._progress.phase != "start" or not (self._order.state or self._order.is_standby):
            return False
        if self._order.is_standby:
            return True
        controller = self._order.daemons[0].unit
        self._units.block([controller])
        runs = self._units.is_active(controller)
        return runs or self._state_digest() != self._progress.state_digest

    def go_back(self) -> None:
        progress = self._progress
        if self._is_past_return():
            progress.error = progress.error or "it was called off too late"
            self._finish()
            return
        if progress.phase != PUT_BACK:
            progress.reached = progress.phase
            self._enter(PUT_BACK)
        try:
            self._put_back(PHASES[: PHASES.index(progress.reached) + 1])
        except Exception as error:
            cause = progress.error.partition("; then ")[0] or "it was called off"
            progress.error = f"{cause}; then {error}"
            self._enter(PUT_BACK)
        else:
            progress.error = progress.error.partition("; then ")[0]
            self._enter(UNDONE)
            self._remove_packages()
            self._state_copy.unlink(missing_ok=True)

    def _put_back(self, begun: tuple[str, ...]) -> None:
        progress = self._progress
        database = self._order.database
        if "install" in begun:
            self._stop_daemons()
            added = self._manager.family(self._order.client).keys() - progress.had.keys()
            self._install_files(self._old, sorted(added))
        if database and "convert" in begun:
            _sh(f"gunzip < {shlex.quote(database.dump_file)} | mariadb")
        if self._order.state and "start" in begun:
            unpack = self._in_state("find . -mindepth 1 -delete; tar -xpf -")
            _sh(f"{unpack} < {shlex.quote(str(self._state_copy))}")
        # The old daemons will now run, so a repeat must not put older data under them.
        progress.reached = PHASES[0]
        self._enter(PUT_BACK)
        if database:
            # It would pass for the dump of a later attempt.
            Path(database.dump_file).unlink(missing_ok=True)
        for daemon in self._daemons:
            self._units.start(daemon, again="install" in begun and not daemon.waits)


def _write(script: str, path: str) -> None:
    """What the script prints, whole or not at all, for root alone."""
    new = shlex.quote(f"{path}.new")
    _sh(f"umask 077; {script} > {new} || {{ rm -f {new}; exit 1; }}; sync {new}")
    os.replace(f"{path}.new", path)


def main(order: Order, goal: str) -> int:
    os.umask(0o022)
    progress = read_progress(order.folder)
    assert progress, "`Begin` has written it"
    upgrade = HostUpgrade(order, progress, Units())
    if goal == UNDONE or progress.phase == PUT_BACK:
        upgrade.go_back()
    else:
        upgrade.go_on(goal)
    return 0
