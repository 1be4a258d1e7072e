"""A controller's phases, with systemd and the packages simulated. The lab tests the real ones."""

import itertools
import shutil
import subprocess
from pathlib import Path

import pytest

from hpcdeploy.agent.probe.rehearsal import Transaction
from hpcdeploy.agent.schedulers.slurm_plugin import built_for
from hpcdeploy.agent.slurm_upgrade import steps
from hpcdeploy.agent.slurm_upgrade.order import Daemon, Database, Order, Progress, read_progress
from hpcdeploy.agent.slurm_upgrade.packages import Debs, UpgradeError
from hpcdeploy.agent.slurm_upgrade.rehearsal import choose

OLD = "24.11"
NEW = "26.05"


class PowerCut(BaseException):
    pass


class Controller:
    """It stands for the units and for the package manager. A daemon refuses data of a later release."""

    def __init__(self, folder, monkeypatch, failing=None):
        self.folder = folder
        self.failing = failing
        self.cut_at = None
        self.acts = 0
        self.packages = OLD
        self.data = {"slurmdbd": OLD, "slurmctld": OLD}
        self.copies = {}
        self.running = {"slurmdbd", "slurmctld"}
        self.blocked = set()
        database = Database("dump", f"{folder}/dump", f"{folder}/release", Daemon("slurmdbd", ""))
        daemons = (Daemon("slurmctld", ""),)
        self.order = Order(NEW, "apt", "client", str(folder), daemons, (), False, "/s", database)
        monkeypatch.setitem(steps.MANAGERS, "apt", self)
        monkeypatch.setattr(steps, "run", lambda *words: self.act(words[0]))
        monkeypatch.setattr(steps, "Units", lambda: self)
        monkeypatch.setattr(steps.os, "umask", lambda mask: 0)
        monkeypatch.setattr(steps.os, "fsync", lambda file: None)
        monkeypatch.setattr(steps, "_sh", self.script)
        monkeypatch.setattr(steps, "_write", self.copy)
        monkeypatch.setattr(steps.HostUpgrade, "_fetch", lambda _: self.fetch())
        Progress(OLD, NEW).save(str(folder))

    def act(self, name):
        self.acts += 1
        if self.acts == self.cut_at:
            raise PowerCut
        if name == self.failing:
            raise UpgradeError(f"{name} failed")

    def fetch(self):
        self.act("fetch")
        for name, release in (("old", OLD), ("new", NEW)):
            (self.folder / name).mkdir(exist_ok=True)
            (self.folder / name / release).touch()

    def copy(self, script, path):
        unit = "slurmdbd" if script.startswith("dump") else "slurmctld"
        assert unit not in self.running
        self.act(f"copy of {unit}")
        self.copies[unit] = self.data[unit]

    def script(self, script):
        if "sha256sum" in script:
            return self.data["slurmctld"]
        unit = "slurmdbd" if "mariadb" in script else "slurmctld"
        assert unit not in self.running
        self.act(f"restore of {unit}")
        self.data[unit] = self.copies[unit]

    def family(self, client):
        return {}

    def install_files(self, files, remove):
        assert (self.running, self.blocked) == (set(), set(self.data))
        self.packages = "half"
        self.act(f"install {files[0].name}")
        self.packages = files[0].name

    def is_active(self, unit):
        return unit in self.running

    def block(self, units):
        self.act("block")
        self.blocked.update(units)

    def unblock(self, units):
        self.blocked.difference_update(units)

    def stop(self, daemon):
        self.act("stop")
        self.running.discard(daemon.unit)

    def start(self, daemon, again=False):
        self.unblock([daemon.unit])
        assert self.packages in (OLD, NEW)
        assert self.data[daemon.unit] <= self.packages
        self.act(f"start {daemon.unit} {self.packages}")
        self.data[daemon.unit] = self.packages
        self.running.add(daemon.unit)
        self.act(f"answer of {daemon.unit} {self.packages}")

    def upgrade(self):
        steps.main(self.order, "done")
        return read_progress(str(self.folder))

    def has(self):
        assert (self.running, self.blocked) == (set(self.data), set())
        return {self.packages, *self.data.values()}


@pytest.mark.parametrize(
    ("failing", "phase", "release"),
    [
        (None, "done", NEW),
        ("fetch", "undone", OLD),
        ("copy of slurmdbd", "undone", OLD),
        ("copy of slurmctld", "undone", OLD),
        (f"install {NEW}", "undone", OLD),
        ("scontrol", "undone", OLD),
        (f"answer of slurmdbd {NEW}", "undone", OLD),
        (f"start slurmctld {NEW}", "undone", OLD),
        (f"answer of slurmctld {NEW}", "done", NEW),
    ],
)
def test_it_ends_whole_on_one_release_wherever_it_fails_and_is_killed(
    tmp_path, monkeypatch, failing, phase, release
):
    for cut_at in itertools.count(1):
        controller = Controller(tmp_path, monkeypatch, failing)
        controller.cut_at = cut_at
        try:
            progress = controller.upgrade()
        except PowerCut:
            progress = controller.upgrade()
        assert (progress.phase, controller.has()) == (phase, {release})
        assert progress.error == (f"{failing} failed" if failing else "")
        if controller.acts < cut_at:
            break


def test_a_way_back_that_fails_keeps_the_daemons_stopped_and_is_tried_again(tmp_path, monkeypatch):
    controller = Controller(tmp_path, monkeypatch, f"start slurmctld {NEW}")
    monkeypatch.setattr(controller, "family", lambda client: 1 / 0)
    assert (controller.upgrade().phase, controller.running) == ("put-back", set())
    monkeypatch.setattr(controller, "family", lambda client: {})
    assert (controller.upgrade().phase, controller.has()) == ("undone", {OLD})


class Repository(Debs):
    def __init__(self, offered, **fields):
        self._offered = offered
        self._fields = fields

    def family(self, client):
        return dict.fromkeys(["slurm-client", "slurmd", "libslurm42t64"], OLD)

    def install(self, specs):
        names = [spec.partition("=")[0] for spec in specs]
        missing = [f"{name} {NEW}.*" for name in names if name not in self._offered]
        installed = {} if missing else dict.fromkeys(names, f"{NEW}.1-1")
        return Transaction(missing, installed, **self._fields)


def test_a_library_of_the_old_release_stays_and_every_other_package_must_be_had():
    order = Order(NEW, "apt", "slurm-client", "")
    both = ["slurm-client", "slurmd"]
    assert choose(Repository(both), order).replaced == both
    with pytest.raises(UpgradeError, match="no repository has slurmd for Slurm 26"):
        choose(Repository(["slurm-client"]), order)
    with pytest.raises(UpgradeError, match="would remove slurmctld"):
        choose(Repository(both, removed=["slurmctld"]), order)


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_a_plugin_says_which_release_it_was_compiled_for(tmp_path):
    source = 'const char plugin_name[] = "x"; const unsigned plugin_version = 0x1a0503;'
    command = ["cc", "-shared", "-s", "-fpic", "-xc", "-", "-o", tmp_path / "plugin.so"]
    subprocess.run(command, input=source, text=True, check=True)
    plugin = (tmp_path / "plugin.so").read_bytes()
    assert built_for(plugin) == built_for(b"an archive" + plugin + b"more") == NEW
    assert built_for(plugin[:999]) == built_for(Path("/bin/sh").read_bytes()) == ""
