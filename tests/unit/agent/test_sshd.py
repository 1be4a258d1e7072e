"""The drop-in that has sshd read the declared keys."""

import pytest

from hpcdeploy.agent.changes.sshd import further_keys

INCLUDE = "Include sshd_config.d/*.conf\n"
DEFAULT = "sshd reads .ssh/authorized_keys .ssh/authorized_keys2 /keys/%u"


def said(folder, main, other=""):
    (folder / "sshd_config.d").mkdir(exist_ok=True)
    (folder / "sshd_config").write_text(main)
    (folder / "sshd_config.d/50-site.conf").write_text(other)
    steps = further_keys("/keys/%u", f"{folder}/stamp", str(folder))
    return [step.what.replace(f"{folder}/", "") for step in steps if step.what]


@pytest.mark.parametrize(
    ("main", "other", "expected"),
    [
        ("#AuthorizedKeysFile old\n", "", DEFAULT),
        ("authorizedkeysfile=\t.ssh/a  # ours\r\n", "", "sshd reads .ssh/a /keys/%u"),
        (
            "AuthorizedKeysFile late\n",
            "AuthorizedKeysFile /k/%u b\n",
            "sshd reads /k/%u b /keys/%u",
        ),
        ("Match User git\n  AuthorizedKeysFile /git\n", "", DEFAULT),
        ("AuthorizedKeysFile none\n", "", "sshd reads /keys/%u"),
    ],
)
def test_the_files_that_the_site_has_set_still_count(tmp_path, main, other, expected):
    assert said(tmp_path, INCLUDE + main, other) == [expected]


@pytest.mark.parametrize("main", ["Port 22\n", f"AuthorizedKeysFile a\n{INCLUDE}"])
def test_a_main_file_that_would_not_read_the_drop_in_first_gets_an_include(tmp_path, main):
    assert said(tmp_path, main)[1] == "sshd_config includes sshd_config.d/00-hpcdeploy.conf first"


def test_a_drop_in_that_sshd_has_not_loaded_is_still_to_do(tmp_path):
    said(tmp_path, INCLUDE)
    files = DEFAULT.removeprefix("sshd reads ")
    text = f"# Written by hpcdeploy. Edits here are undone.\nAuthorizedKeysFile {files}\n"
    (tmp_path / "sshd_config.d/00-hpcdeploy.conf").write_text(text)
    assert said(tmp_path, INCLUDE) == [DEFAULT]
    (tmp_path / "stamp").write_text(text)
    assert said(tmp_path, INCLUDE) == []
