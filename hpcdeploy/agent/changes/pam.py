"""Has sshd let a user onto a node only into one of their jobs. Admins always get in."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence

from hpcdeploy.agent.changes.steps import Step, text_of, writing

BEGIN = "# BEGIN hpcdeploy"
END = "# END hpcdeploy"
# After a line that was changed, so that it can be put back.
WAS = " # hpcdeploy: was "
# Each test jumps over the rest, and so leaves the system's own rules, such as expiry, in force.
_RULES = """\
account [success=4 default=ignore] pam_succeed_if.so quiet uid = 0
account [success=3 default=ignore] pam_listfile.so quiet onerr=fail item=user sense=allow file={admins}
account [success=2 default=ignore] pam_succeed_if.so quiet user ingroup sudo:wheel:admin
account [success=1 default=ignore] pam_exec.so quiet {may_sudo}
account required pam_slurm_adopt.so
"""
_SESSIONS = re.compile(
    r"(?m)^(?:@include\s+(common-session)|session\s+include\s+(password-auth))[ \t]*$"
)


def only_into_jobs(
    admins: Sequence[str], listed: str, may_sudo: str, folder: str = "/etc/pam.d"
) -> Iterator[Step]:
    """`listed` is a file that keeps every login through which this was ever applied."""
    logins = {
        *(text_of(f"{listed}.logins") or "").split(),
        *filter(None, [os.environ.get("SUDO_USER")]),
    }
    for path, names in ((f"{listed}.logins", logins), (listed, {*logins, *admins})):
        if (text := "".join(f"{name}\n" for name in sorted(names))) != text_of(path):
            yield Step(
                f"always let in: {', '.join(sorted({*logins, *admins}))}", writing(path, text)
            )
    sshd = f"{folder}/sshd"
    if (now := text_of(sshd)) is None:
        return
    plain = re.sub(f"(?m)^.*{WAS}", "", re.sub(f"(?s){BEGIN}\n.*?{END}\n", "", now))
    if include := _SESSIONS.search(plain):
        # pam_systemd would move the login out of the job's cgroup again.
        lines = text_of(f"{folder}/{include[1] or include[2]}") or ""
        copy = re.sub(
            r"(?m)^-?session\s.*pam_systemd\.so.*", "session optional pam_permit.so", lines
        )
        if copy != text_of(own := f"{folder}/hpcdeploy-session"):
            yield Step("logins stay in the job's cgroup", writing(own, copy))
        plain = plain.replace(include[0], f"session include hpcdeploy-session{WAS}{include[0]}", 1)
    wanted = f"{BEGIN}\n{_RULES.format(admins=listed, may_sudo=may_sudo)}{END}\n{plain}"
    if wanted != now:
        yield Step("users without a job are refused", writing(sshd, wanted), writing(sshd, now))
