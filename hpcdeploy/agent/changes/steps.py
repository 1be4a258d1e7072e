"""A program gives the steps that a host still needs.

Its guard lists them, and its script takes them.
"""

from __future__ import annotations

import os
import shlex
import subprocess
from collections.abc import Callable, Iterable
from typing import NamedTuple

from hpcdeploy.agent.changes.answer import GuardAnswer

REVERT_SECONDS = 45
# Defines `patiently COMMAND`. While unattended upgrades run, `apt-get update` and `apt-mark` fail
# at once, whatever DPkg::Lock::Timeout says.
PATIENTLY = """\
patiently() {
  for try in $(seq 300); do
    if said=$(LC_ALL=C "$@" 2>&1); then printf '%s\\n' "$said"; return 0; fi
    case $said in *'Could not get lock'* | *'locked by'*) sleep 2 ;; *) break ;; esac
  done
  printf '%s\\n' "$said" >&2; return 1
}
"""


class Refused(Exception):
    pass


class Step(NamedTuple):
    what: str
    script: str
    # Takes it back.
    back: str = ""
    harms_jobs: bool = False
    replaces: bool = False
    # What the admin has to agree to. It goes on from "The plan".
    consequence: str = ""


def call(*command: str) -> subprocess.CompletedProcess[str]:
    try:
        environment = {
            **os.environ,
            "LC_ALL": "C",
            "PATH": f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin",
        }
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, env=environment
        )
    except FileNotFoundError:
        return subprocess.CompletedProcess(command, 127, "", f"there is no {command[0]}")


def output(*command: str) -> str:
    """Raises OSError if it fails."""
    if (done := call(*command)).returncode:
        raise OSError(f"{' '.join(command[:2])}: {(done.stderr or done.stdout).strip()}")
    return done.stdout


def is_active(unit: str) -> bool:
    return not call("systemctl", "is-active", "-q", unit).returncode


def text_of(path: str) -> str | None:
    try:
        with open(path, errors="surrogateescape") as file:
            return file.read()
    except FileNotFoundError:
        return None


def writing(path: str, text: str | None, mode: int = 0o644) -> str:
    """The script that gives a file this text, or removes it. No one gains a right to read it."""
    if text is None:
        return shlex.join(["rm", "-f", path])
    if os.path.exists(path):
        mode &= os.stat(path).st_mode | 0o700
    folder, new = shlex.quote(os.path.dirname(path)), shlex.quote(f"{path}.new~")
    return (
        f"(umask 022; mkdir -p {folder}; umask 077; printf %s {shlex.quote(text)} > {new}; "
        f"chmod {mode:o} {new})\n"
        f"mv {new} {shlex.quote(path)}"
    )


def _timer(name: str) -> str:
    return f"hpcdeploy-revert-{name}"


def _unconfirmed(name: str | None) -> bool:
    return bool(
        name and os.path.exists(f"/run/{_timer(name)}.sh") and is_active(f"{_timer(name)}.timer")
    )


def _verdict(steps: list[Step], revert: str | None) -> tuple[int, str]:
    if not steps and _unconfirmed(revert):
        steps = [Step("the last change is not confirmed", "")]
    if not steps:
        return 0, ""
    answer = GuardAnswer(
        "\n".join(dict.fromkeys(step.what for step in steps if step.what)),
        replaces=any(step.replaces for step in steps),
        harmless=not any(step.harms_jobs for step in steps),
        consequences=tuple(step.consequence for step in steps if step.consequence),
    )
    return 1, answer.printed()


def _take(steps: Iterable[Step], revert: str | None) -> tuple[int, str]:
    if revert and (steps := list(steps)) and not _unconfirmed(revert):
        # In a file, because systemd would expand what follows a $ or % in a command.
        path, back = f"/run/{_timer(revert)}.sh", "\n".join(step.back for step in reversed(steps))
        output("sh", "-ec", writing(path, back, 0o600))
        timer = [
            f"--unit={_timer(revert)}",
            f"--on-active={REVERT_SECONDS}",
            "--timer-property=AccuracySec=1",
        ]
        output("systemd-run", "--quiet", "--collect", *timer, "sh", path)
    for step in steps:
        if (done := call("sh", "-ec", step.script)).returncode:
            return 1, f"{step.what}\n{done.stdout}{done.stderr}"
        print(step.what, flush=True)
    return 0, ""


def _confirm(steps: Callable[[], Iterable[Step]], revert: str) -> tuple[int, str]:
    call("sh", "-c", f"systemctl stop {_timer(revert)}.timer; rm -f /run/{_timer(revert)}.sh")
    undone = "; ".join(step.what for step in steps() if step.what)
    return (
        (1, f"This cut the connection or did not hold, and is undone: {undone}")
        if undone
        else (0, "")
    )


def outcome(
    mode: str, steps: Callable[[], Iterable[Step]], revert: str | None = None
) -> tuple[int, str]:
    """The exit status and the output of a `guard`, a `script` or a `confirm`.

    With `revert`, the steps are taken back unless the confirm follows in time, over a new
    connection.
    """
    try:
        if mode == "confirm":
            return _confirm(steps, revert or "")
        return _verdict(list(steps()), revert) if mode == "guard" else _take(steps(), revert)
    except Refused as refusal:
        return 1, GuardAnswer(str(refusal), refused=True).printed()
    except Exception as error:
        # Not 1, which says that the state was read.
        return 2, f"error: {error}"
