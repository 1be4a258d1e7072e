"""Who sshd lets onto a host. Admins always get in."""

from __future__ import annotations

import re
from collections.abc import Iterator

from hpcdeploy.agent.changes.steps import Step, text_of, writing

BEGIN = "# BEGIN hpcdeploy"
END = "# END hpcdeploy"
# After those, in the marks around the rules of `only_admins`.
ADMINS = " admins"
# After a line that was changed, so that it can be put back.
WAS = " # hpcdeploy: was "
_ADOPT = "pam_slurm_adopt.so action_adopt_failure=deny action_generic_failure=deny"
_SESSIONS = re.compile(
    r"(?m)^(?:@include\s+(common-session)|session\s+include\s+(password-auth))[ \t]*$"
)


def _rules(login: str | None, test: str, for_others: list[str]) -> str:
    """Each test jumps over the rest, and so leaves the system's own rules, such as expiry, in force."""
    tests = [
        "pam_succeed_if.so quiet uid = 0",
        *([f"pam_succeed_if.so quiet user = {login}"] if login else []),
        "pam_succeed_if.so quiet user ingroup sudo:wheel:admin",
        f"pam_exec.so quiet {test}",
    ]
    total = len(tests) + len(for_others)
    lines = [
        f"account [success={total - place} default=ignore] {module}\n"
        for place, module in enumerate(tests, start=1)
    ]
    return "".join([*lines, *(f"account required {module}\n" for module in for_others)])


def only_into_jobs(
    login: str | None, test: str, has_directory: bool, folder: str = "/etc/pam.d"
) -> Iterator[Step]:
    """`login` always gets in, and so does a user for whom the program `test` succeeds."""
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
    # SSSD changes the file that was copied above. This line makes the same run copy it again.
    note = "# With the directory.\n" if has_directory else ""
    wanted = f"{BEGIN}\n{note}{_rules(login, test, [_ADOPT])}{END}\n{plain}"
    if wanted != now:
        yield Step("users without a job are refused", writing(sshd, wanted), writing(sshd, now))


def only_admins(
    login: str | None, test: str, users: str, has_directory: bool, folder: str = "/etc/pam.d"
) -> Iterator[Step]:
    """Refuses the users whom the file `users` lists, and those of the directory.

    The site's own accounts, such as one for backups, still get in.
    """
    sshd = f"{folder}/sshd"
    if (now := text_of(sshd)) is None:
        return
    plain = re.sub(f"(?s){BEGIN}{ADMINS}\n.*?{END}{ADMINS}\n", "", now)
    refusing = [f"pam_listfile.so quiet onerr=fail item=user sense=deny file={users}"]
    refusing += ["pam_localuser.so"] if has_directory else []
    wanted = f"{BEGIN}{ADMINS}\n{_rules(login, test, refusing)}{END}{ADMINS}\n{plain}"
    if wanted != now:
        yield Step("users who are no admins are refused", writing(sshd, wanted), writing(sshd, now))
