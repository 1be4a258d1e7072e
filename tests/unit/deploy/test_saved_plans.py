import json
import re
import shlex

import pytest
import yaml

import hpcdeploy
from hpcdeploy.cli import app
from hpcdeploy.spec.typed_secrets import holds_secret
from tests.fake.site import CLUSTER
from tests.support import ROOT

WITHOUT_SHORT = ("    short: {nodes: [node1], max_time: 30m}\n", "")
NEW_MTU = ("mtu: 9000", "mtu: 1500")
CONF = "/etc/slurm/slurm.conf"


@pytest.fixture
def site(fake, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return fake(CLUSTER).deployed()


def refusal(site, *arguments):
    problems = site.apply("--plan", "plan.json", *arguments, code=2)["problems"]
    assert not site.log
    return problems[-1]["message"]


def test_a_saved_plan_that_drains_is_applied_once_with_no_question(site):
    site.edit(NEW_MTU)
    assert site.apply(code=2)["problems"][-1]["code"] == "confirm"
    planned = site.run("plan", "-o", "plan.json", "--markdown")
    assert "- `drains node[1-3], to change" in planned["markdown"]
    applied = site.apply("--plan", "plan.json")
    assert {c["resource"] for c in applied["changes"]} == {
        c["resource"] for c in planned["changes"]
    }
    assert site.run("plan")["changes"] == []
    site.log.clear()
    assert "no longer what the plan says" in refusal(site)


def test_it_is_refused_after_the_file_or_a_host_has_changed_even_with_yes(site):
    site.edit(WITHOUT_SHORT)
    site.run("plan", "-o", "plan.json")
    site.edit(NEW_MTU)
    assert "cluster file has changed" in refusal(site, "--yes")
    site.edit(NEW_MTU[::-1])
    site.hosts["node3"].reachable = False
    assert "node3" in refusal(site)
    site.hosts["node3"].reachable = True
    site.hosts["node2"].files["/etc/hosts"].content = b""
    assert re.search("node2 .*/etc/hosts", refusal(site, "--yes"))


def test_what_is_typed_on_a_host_is_neither_leaked_nor_markup_and_is_still_compared(site, tmp_path):
    conf = site.hosts["head1"].files[CONF]
    conf.content += b"API_KEY=hunter2-one\n# ```\n"
    planned = site.run("plan", "-o", "plan.json", "--markdown")
    assert "hunter2" not in json.dumps(planned) + (tmp_path / "plan.json").read_text()
    assert "````diff\n" in planned["markdown"]
    conf.content = conf.content.replace(b"-one", b"-two")
    assert "edited on its host" in refusal(site)


@pytest.mark.parametrize(
    ("line", "is_secret"),
    [
        ("-export HF_TOKEN='abc'", True),
        ("-proxy=http://ada:abc@proxy.example.org", True),
        ('-  "password": "abc"', True),
        ("+PartitionName=short Nodes=node1 MaxTime=30", False),
        ("+password_file: /root/ldap", False),
    ],
)
def test_which_lines_are_left_out(line, is_secret):
    assert holds_secret(line) == is_secret


def test_the_limit_is_saved_with_the_plan_and_the_api_does_the_same(site):
    for name in ("node1", "node2"):
        site.hosts[name].files["/etc/hosts"].content = b""
    cluster = hpcdeploy.load(site.file)
    assert hpcdeploy.plan(cluster, limit="node1", output="plan.json").saved.exists()
    assert "its own --limit" in refusal(site, "--limit", "node2")
    assert hpcdeploy.apply(cluster, plan="plan.json", validate=False)
    assert {host for host, _ in site.log} == {"node1"}


def test_only_a_plan_is_replaced_or_applied(site, tmp_path):
    before = site.file.read_text()
    site.run("plan", "-o", str(site.file), code=2)
    assert site.file.read_text() == before
    site.run("plan", "-o", "plan.json")
    site.run("plan", "-o", "plan.json")
    saved = tmp_path / "plan.json"
    whole = saved.read_text()
    for text in ("", "[]", whole[:-20]):
        saved.write_text(text)
        assert "no saved plan" in refusal(site)
    saved.write_text(whole.replace('"format": 1', '"format": 2'))
    assert "format" in refusal(site)
    saved.write_text("\ufeff" + whole.replace("\n", "\r\n"))
    site.apply("--plan", "plan.json")


@pytest.mark.parametrize("name", ["github-actions.yml", "gitlab-ci.yml"])
def test_a_workflows_commands_plan_apply_and_find_drift(site, name):
    text = (ROOT / "workflows" / name).read_text()
    assert {"plan", "apply", "drift"} <= yaml.safe_load(text).get(
        "jobs", yaml.safe_load(text)
    ).keys()
    lines = re.findall(r'hpcdeploy (\w+ "\$CLUSTER_FILE"[^>\n]*)', text)
    lock, plan, apply, drift = (
        shlex.split(line.replace("$CLUSTER_FILE", str(site.file))) for line in lines
    )
    site.edit(WITHOUT_SHORT)
    steps = [lock, drift, plan, [*apply, "--no-validate"], drift]
    assert [app.run(words) for words in steps] == [0, 3, 0, 0, 0]
