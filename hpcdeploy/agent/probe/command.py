"""Runs a shell script, within a time limit."""

from __future__ import annotations

import contextlib
import os
import pwd
import signal
import subprocess
from dataclasses import dataclass
from typing import Any

from hpcdeploy.agent.probe.question import Question

_GRACE = 5
_PATH = "/usr/local/bin:/usr/bin:/bin"


@dataclass(frozen=True)
class Output:
    code: int
    out: str
    err: str

    def gist(self) -> str:
        """The line that is likeliest to say what went wrong."""
        lines = [
            line.strip() for line in (self.err.strip() or self.out).splitlines() if line.strip()
        ]
        errors = [line for line in lines if "error" in line.lower()]
        # A traceback ends with its cause. Other programs start with it, and go on with its effects.
        chosen = (
            lines[-1:]
            if "Traceback (most recent call last)" in self.err or not errors
            else errors[:1]
        )
        return chosen[0][:300].rstrip(".") if chosen else f"exit status {self.code}"


@dataclass(frozen=True)
class Evaluate(Question[Output]):
    """Runs a guard that is Python, without starting another one."""

    source: str

    def time_limit(self) -> float:
        return 60.0

    def answer(self) -> Output:
        names: dict[str, Any] = {"__name__": "guard"}
        exec(self.source, names)
        code, out = names["result"]
        return Output(code, out, "")


@dataclass(frozen=True)
class Run(Question[Output]):
    """Runs under `sh -e`. With `user`, it gets that user's ids and a fresh environment, but
    for the paths of programs and libraries.
    """

    script: str
    seconds: float = 20
    user: str | None = None

    def time_limit(self) -> float:
        return self.seconds + 2 * _GRACE

    def answer(self) -> Output:
        path = f"{os.environ.get('PATH', _PATH)}:/usr/local/sbin:/usr/sbin:/sbin"
        options: dict[str, Any] = {"env": {**os.environ, "PATH": path, "LC_ALL": "C"}}
        if self.user:
            try:
                entry = pwd.getpwnam(self.user)
            except KeyError:
                raise LookupError(f"there is no user {self.user}") from None
            options["env"] = {
                "PATH": os.environ.get("PATH", _PATH),
                **{name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ},
                "HOME": entry.pw_dir,
                "USER": self.user,
                "LOGNAME": self.user,
            }
            if entry.pw_uid != os.getuid():
                groups = os.getgrouplist(self.user, entry.pw_gid)
                options.update(user=entry.pw_uid, group=entry.pw_gid, extra_groups=groups)
        process = subprocess.Popen(
            ["/bin/sh", "-ec", self.script.encode()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd="/",
            start_new_session=True,
            **options,
        )
        try:
            out, err = process.communicate(timeout=self.seconds)
        except subprocess.TimeoutExpired:
            # SIGTERM first, so that srun cancels its job.
            for stop in (signal.SIGTERM, signal.SIGKILL):
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, stop)
                    process.wait(_GRACE / 2)
            raise TimeoutError(f"no answer in {self.seconds:.0f} s") from None
        return Output(
            process.returncode, out.decode(errors="replace"), err.decode(errors="replace")
        )
