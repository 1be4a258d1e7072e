"""No secret that the file names passes through another program's output."""

import pytest

from hpcdeploy.agent import alertmanager
from hpcdeploy.agent.probe.command import Output
from hpcdeploy.deploy.hiding import WITHHELD, hidden, hider
from tests.fake.site import CLUSTER

URL = "https://hooks.example.org/services/T0KEN-abc123?key=s3cr3t%2Bx"
MONITORED = f"{CLUSTER}monitoring: {{server: head1, webhook_file: /root/webhook}}\n"


@pytest.mark.parametrize(
    "said",
    [
        f'parse \\"{URL}\\\\nsecond line\\": invalid control character',
        'Post "/services/T0KEN-abc123": refused',
        "key=s3cr3t%252Bx",
    ],
)
def test_a_secret_is_hidden_whole_in_part_and_escaped(said):
    shown = hidden(said, [f"{URL}\r\nsecond line\n"])
    assert "***" in shown
    assert "T0KEN" not in shown
    assert "s3cr3t" not in shown


def test_a_failed_step_and_its_journal_are_shown_without_the_secret(fake):
    site = fake(MONITORED)
    head = site.hosts["head1"]
    head.write("/root/webhook", f"{URL}\n", 0o600)
    head.failing["service:prometheus-alertmanager"] = f"cannot use {URL}"
    head.outputs["journalctl --quiet"] = Output(0, f"bad url {URL} in line 1", "")
    shown = str(site.apply("--yes", code=1)) + site.said
    assert "cannot use ***" in shown
    assert "bad url *** in line 1" in shown
    assert "T0KEN" not in shown


def test_nothing_is_shown_while_the_secrets_cannot_be_read(fake):
    site = fake(MONITORED)
    site.hosts["head1"].reachable = False
    assert hider(site.cluster)(f"bad url {URL}") == WITHHELD


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_webhook_is_read_as_people_save_it(encoding):
    assert alertmanager.webhook_url(f"# ops\r\n{URL} \r\n\r\n".encode(encoding)) == URL


@pytest.mark.parametrize("text", [f"{URL}\n{URL}2\n", f"url: {URL}", ""])
def test_a_webhook_that_is_not_one_url_is_refused_and_not_repeated(text):
    with pytest.raises(SystemExit, match="webhook_file") as refused:
        alertmanager.webhook_url(text.encode())
    assert "T0KEN" not in str(refused.value)
