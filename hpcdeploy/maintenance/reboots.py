"""Reboots hosts, and waits until they are back."""

import time
from collections.abc import Collection, Mapping

from hpcdeploy.agent.probe.command import Run
from hpcdeploy.base.hostlist import fold
from hpcdeploy.remote.ask import run_on_each
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.state.progress import Progress

BOOT_ID = Run("cat /proc/sys/kernel/random/boot_id")
# Later, so that the answer still gets out.
REBOOT = Run("systemd-run --quiet --on-active=1 --timer-property=AccuracySec=1 systemctl reboot")
STARTED = Run("timeout 590 systemctl is-system-running --wait || true", 600)
# A server with terabytes of memory takes a quarter of an hour.
_RETURN_SECONDS = 1800


def reboot(cluster: Cluster, hosts: Collection[str], progress: Progress) -> dict[str, str]:
    """Gives those that failed, each with the reason."""
    before, failed = run_on_each(cluster, hosts, BOOT_ID)
    progress.say(f"Rebooting {fold(before)}")
    away, refused = run_on_each(cluster, before, REBOOT)
    return failed | refused | await_boots(cluster, {host: before[host] for host in away}, progress)


def await_boots(
    cluster: Cluster, before: Mapping[str, str | None], progress: Progress
) -> dict[str, str]:
    """`before` has each host's last boot id, if that is known. Gives those that are not back."""
    away = set(before)
    deadline = time.monotonic() + _RETURN_SECONDS
    while away and time.monotonic() < deadline:
        progress.doing(f"Waiting for {fold(away)} to come back")
        time.sleep(2)
        now, _ = run_on_each(cluster, away, BOOT_ID)
        away = {host for host in away if now.get(host, before[host]) == before[host]}
    run_on_each(cluster, before.keys() - away, STARTED)
    return dict.fromkeys(away, f"it is not back after {_RETURN_SECONDS // 60} minutes")
