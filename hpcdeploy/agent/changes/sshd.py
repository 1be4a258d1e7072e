"""Has sshd look for a user's keys in one more file, besides those that the site has set."""

from __future__ import annotations

import fnmatch
import glob
import os
import re
from collections.abc import Iterator

from hpcdeploy.agent.changes.steps import Step, text_of, writing

_DEFAULT_FILES = ".ssh/authorized_keys .ssh/authorized_keys2"
# The unit is `ssh` on Debian and Ubuntu, and `sshd` on EL. Open connections outlive a reload.
_RELOAD = """\
for unit in ssh sshd; do
  if systemctl is-active -q $unit; then systemctl reload $unit; break; fi
done"""


def _key_files(path: str, drop_in: str, depth: int = 0) -> Iterator[str | None]:
    """Each value of AuthorizedKeysFile in sshd's order of reading, and None for the drop-in's."""
    for line in (text_of(path) or "").splitlines():
        if not (directive := re.match(r"\s*(\w+)[\s=]+(.*?)(\s+#.*)?\s*$", line)):
            continue
        keyword, value = directive[1].lower(), directive[2]
        if keyword == "match":
            return
        if keyword == "authorizedkeysfile":
            yield value
        elif keyword == "include" and depth < 16:
            for word in value.split():
                pattern = os.path.join(os.path.dirname(os.path.dirname(drop_in)), word.strip('"'))
                for included in sorted({*glob.glob(pattern), *fnmatch.filter([drop_in], pattern)}):
                    if included == drop_in:
                        yield None
                    else:
                        yield from _key_files(included, drop_in, depth + 1)


def further_keys(keys: str, stamp: str, folder: str = "/etc/ssh") -> Iterator[Step]:
    """sshd takes the first value that it reads, so the drop-in comes first and repeats the site's.

    `stamp` holds the drop-in that sshd was last reloaded with.
    """
    main, drop_in = f"{folder}/sshd_config", f"{folder}/sshd_config.d/00-hpcdeploy.conf"
    if text_of(main) is None:
        return
    values = list(_key_files(main, drop_in))
    own = next(filter(None, values), _DEFAULT_FILES)
    files = keys if own.lower() == "none" else f"{own} {keys}"
    text = f"# Written by hpcdeploy. Edits here are undone.\nAuthorizedKeysFile {files}\n"
    comes_first = values[:1] == [None]
    if comes_first and text_of(drop_in) == text and text_of(stamp) == text:
        return
    yield Step("", f"mkdir -p /run/sshd; sshd -t -f {main}; rm -f {stamp}")
    yield Step(f"sshd reads {files}", writing(drop_in, text))
    if not comes_first:
        include = f"sed -i --follow-symlinks '1i Include {drop_in}' {main}"
        yield Step(f"{main} includes {drop_in} first", include)
    yield Step("", f"sshd -t -f {main}\n{_RELOAD}\n{writing(stamp, text)}")
