"""Tells a password or a token from a setting, by its name and its form."""

import re

MESSAGE = "This is a password or a token, and would be copied to where others can read it."
FOR_VARIABLES = "Put it in a file on the controller, and name that under `secret_variables`."
_NAME = re.compile(
    r"(?i:(^|_)(token|secret|passw(or)?d|pass|pwd|passphrase|authtok|credentials?)$"
    r"|(api|access|secret|private|auth)_?key$)"
    r"|PGPASSWORD$|(?i:(storage|jobcomp)pass$)|[a-z](Pass|Passwd|Password|Secret|Token)$"
)
# A switch, or the path of a file or a socket.
_HARMLESS = re.compile(r"(?i)|[01]|true|false|yes|no|on|off|none|(/|~/|\$\w+/)[\w./-]*")
_VALUE = re.compile(
    r"(?i:(pass|passwd|password|secret|token)\s*=\s*[^\s/])"
    r"|https?://[^/\s]*@|://[^/\s@]*:[^/\s]*@"
    r"|\b(hf_|ghp_|github_pat_|glpat-|xox[bp]-|sk-)[\w-]{20}"
)


def is_secret(name: str, value: str) -> bool:
    return bool(_VALUE.search(value) or (_NAME.search(name) and not _HARMLESS.fullmatch(value)))


def holds_secret(line: str) -> bool:
    """For a line of any file or script."""
    settings = re.findall(r"""\b(\w+)["']?\s*[=:]\s*["']?(?=([^\s"']{0,200}))""", line)
    settings += re.findall(r"(?<!\S)--([\w-]+)[ =](?=(\S{1,200}))", line)
    return is_secret("", line) or any(
        is_secret(name.replace("-", "_"), value) for name, value in settings
    )
