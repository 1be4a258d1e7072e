"""Runs the manual's commands in order, as a newcomer would: from a fresh clone, with empty caches.

Each test names its blocks in a `shows` mark, so that a quick test can tell that none is left out.
What stands in for a site is in the `edits`: lab hosts without GPUs, a registry on loopback, and a
base from Debian's mirror.
"""

import json
import os
import re
import shlex
import sys

import pytest

import hpcdeploy
from tests import containers
from tests.docs.blocks import block, edited
from tests.lab.harness import Lab
from tests.lab.researcher import follow_the_guide
from tests.support import NO_ROUTE, finding, hpcdeploy_json, needs_root, run, snapshot

pytestmark = [needs_root, pytest.mark.docs]
shows = pytest.mark.shows

IN_A_LAB = {
    "ssh: {user: root}": "connection: lab",
    "cpus: 32": "cpus: 2",
    "256GiB": "4GiB",
    "    gpus: {model: a10, count: 2}\n": "",
    'nvidia: {driver: "550"}\n': "",
}
TRAIN = "import os, sys; print('rank', os.environ.get('RANK'), sys.argv[1:], 'loss=1 val_loss=2')"


class Newcomer:
    def __init__(self, folder):
        self.clone, self.site, self.venv = folder / "clone", folder / "site", folder / "venv"
        for made in (self.clone, self.site, folder / "home"):
            made.mkdir()
        snapshot(self.clone)
        run(sys.executable, "-m", "venv", self.venv)
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("XDG_", "PYTHON"))
        }
        own = {
            "HOME": str(folder / "home"),
            "PATH": f"{self.venv}/bin:{os.environ['PATH']}",
            "LC_ALL": "C.UTF-8",
        }
        self.variables = inherited | own | containers.LOGIN

    def types(self, shown, folder, edits=None, prefix=()):
        """Gives all output.

        A command must succeed, unless a failed check is shown for it, and then print that.
        """
        printed = ""
        for command, output in shown._replace(text=edited(shown.text, edits or {})).commands():
            code = int(output.startswith("FAIL"))
            done = run(*prefix, "bash", "-ec", command, cwd=folder, env=self.variables, code=code)
            print(f"$ {command}\n{done.stderr}{done.stdout}")
            # Neither colours nor progress bars, since this is no terminal.
            assert not re.search(r"\x1b|\d%\||Traceback", done.stdout + done.stderr)
            for status, check, hosts in re.findall(r"(?m)^(PASS|FAIL) +(\S+) +(\S+)", output):
                assert re.search(rf"(?m)^{status} +{check} +{re.escape(hosts)} ", done.stdout)
            printed += done.stdout
        return printed


@pytest.fixture
def shown(request):
    return [
        block(mark.args[0], cue)
        for mark in request.node.iter_markers("shows")
        for cue in mark.args[1:]
    ]


@pytest.fixture(scope="module")
def me(tmp_path_factory):
    return Newcomer(tmp_path_factory.mktemp("walk"))


@pytest.fixture(scope="module")
def lab(me):
    with Lab(
        me.site, edited(block("guide-admin", "name: birch").text, IN_A_LAB), name="cluster.yaml"
    ) as lab:
        yield lab


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with containers.registry(tmp_path_factory.mktemp("registry")) as address:
        yield address


def on_login_host(lab, shown, edits=None):
    script = re.sub(r" --gpus \d| --nv", "", edited(shown.text, edits or {}))
    printed = lab.as_ada(f"set -e; exec 2>&1\n{script}")
    print(script, printed)
    return printed


def assert_passed(printed, check):
    """A check that passes has no row, but the last lines name its group."""
    assert not re.search(rf"(?m)^(SKIP|WARN|FAIL) .*{check}", printed)
    group = check.partition(".")[0]
    assert re.search(rf"All \d+ checks passed:[^.]*\b{group}\b|Checks: \d+ passed", printed)


def assert_ran(site, check, *hosts):
    """On just these hosts, by the evidence that the last run left."""
    (evidence,) = site.glob(".hpcdeploy/*.evidence.json")
    document = hpcdeploy_json("validate", site / "cluster.yaml", "--from-evidence", evidence)
    assert finding(document, check, "pass")["hosts"] == list(hosts)


def assert_trained(printed, *forms):
    results = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
    assert [(result["form"], result["ranks"]) for result in results] == [
        (form, 2) for form in forms
    ]


@shows("README", "pip install .")
def test_this_machine_gets_pytorch(me, shown):
    assert_passed(me.types(shown[0], me.clone), "env.smoke")


@shows("README", "fit 70B")
@shows("fit", "fit 70B")
def test_models_are_sized(me, shown):
    sizes = {
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
    }
    (me.clone / "llama").mkdir()
    (me.clone / "llama/config.json").write_text(
        json.dumps({"model_type": "llama", "vocab_size": 32000, **sizes})
    )
    for own in shown:
        edits = {"cluster.yaml": "inventories/atlas.yaml"} if own.page == "fit" else {}
        assert "h100" in me.types(own, me.clone, edits, prefix=NO_ROUTE).lower()


@shows("fit", "--measure")
def test_a_model_is_measured(me, shown):
    file = me.clone / "cluster.yaml"
    file.write_text(
        edited(
            file.read_text(),
            {
                "environments:\n": (
                    "environments:\n  llm: {recipe: pytorch, packages: transformers}\n"
                )
            },
        )
    )
    run(
        "sh",
        "-ec",
        "pip install -q '.[plot]'; hpcdeploy apply cluster.yaml --no-validate",
        cwd=me.clone,
        env=me.variables,
    )
    assert "erplexity" in me.types(shown[0], me.clone)
    assert (me.clone / "curve.png").read_bytes().startswith(b"\x89PNG")


@shows("README", "lab up")
def test_the_lab_finds_a_bad_switch_port(me, shown):
    try:
        assert me.types(shown[0], me.clone).count("Python 3.") == 3
    finally:
        run(me.venv / "bin/hpcdeploy", "lab", "down", me.clone / "inventories/lab.yaml")


@shows("README", "image build")
def test_an_image_is_built_with_no_cluster(me, shown):
    file, cpu = me.clone / "inventories/images.yaml", "{environment: torch-cpu"
    file.write_text(
        edited(file.read_text(), {cpu: f"{cpu}, base: {containers.make_base(me.site / 'base')}"})
    )
    assert "images/torch-cpu.sif: built" in me.types(
        shown[0], me.clone, prefix=containers.UNPRIVILEGED
    )


@shows("guide-admin", "hpcdeploy lint")
def test_an_admin_brings_up_four_hosts(me, lab, shown):
    assert_passed(me.types(shown[0], me.site), "mpi.allreduce")
    assert_ran(me.site, "mpi.allreduce", "gpu01", "gpu02", "gpu03")


@shows("guide-admin", "--limit gpu04")
def test_and_adds_a_node_while_a_job_runs(me, lab, shown):
    lab.file.write_text(edited(lab.file.read_text(), {"gpu[01-03]": "gpu[01-04]"}))
    lab.up()
    with lab.job("-w", "gpu01") as job:
        # Before that, `apply` has said that it could start no job on the busy node.
        assert me.types(shown[0], me.site).splitlines()[-1].startswith("All ")
        assert_ran(me.site, "scheduler.job", "gpu03", "gpu04")
        lab.finish(job)


@shows("apply", "ansible-playbook")
def test_the_rendered_tree_runs_alone(me, lab, shown):
    assert (
        len(re.findall(r"(?m)^(?:gpu|head).* unreachable=0 +failed=0", me.types(shown[0], me.site)))
        == 5
    )
    lab.assert_in_step()


@shows("images", "openssl genpkey", "image push", "hpcdeploy apply")
def test_a_ci_job_publishes_an_image_and_the_cluster_gets_it(me, lab, registry, shown):
    once, job, apply = shown
    edits = {
        "registry.example.org/research": f"{registry}/research\n  https: false",
        "torch}": "torch, base: base}",
    }
    lab.file.write_text(lab.file.read_text() + edited(block("images", "registry:").text, edits))
    me.types(once, me.site)
    edits = {"registry.example.org/research": f"{registry}/research --no-https"}
    assert "torch:v1: pushed, signed" in me.types(
        job, me.site, edits, prefix=containers.UNPRIVILEGED
    )
    assert_passed(me.types(apply, me.site), "env.image")


@shows("guide-researcher", "uv sync", "hpcdeploy.submit")
def test_a_researcher_trains_from_an_environment_of_her_own(lab, shown):
    follow_the_guide(lab, *shown)


@shows("guide-researcher", "module avail", "image pull", "./torch.sif")
def test_a_researcher_trains_on_two_nodes_also_from_an_image_that_was_pulled(
    me, lab, registry, shown
):
    sites, pull, own = shown
    assert_trained(on_login_host(lab, sites), "data", "fsdp")
    copy = "hpcdeploy lab exec cluster.yaml head1 -- su - ada -c 'cat > torch.sif' < torch.sif"
    edits = {
        "registry.example.org": registry,
        "--key": "--no-https --key",
        "scp torch.sif head1:": copy,
    }
    assert "signature verified" in me.types(pull, me.site, edits)
    assert_trained(on_login_host(lab, own), "data")


@shows("jobs", "torch_parallel.py", "hpcdeploy sweep", "load_study")
def test_jobs_and_sweeps(lab, shown):
    submit, sweep, study = shown
    assert_trained(on_login_host(lab, submit), "data", "fsdp", "model", "hybrid")
    lab.as_ada("cat > train.py", input=TRAIN)
    assert "Best of 3" in on_login_host(lab, sweep, {"--trials 40": "--trials 3"})
    assert (
        lab.as_ada("module load torch; python", input=f"{study.text}print(study.best_value)")
        == "2.0"
    )


@shows("README", "hpcdeploy sweep")
def test_the_readmes_jobs(lab, shown):
    lab.as_ada("rm -r train.sweep")
    printed = on_login_host(lab, shown[0], {"--trials 40": "--trials 2"})
    assert ("rank 3" in printed, "Best of 2" in printed) == (True, True)


@shows("images", "srun -N2")
def test_an_images_module(lab, shown):
    assert on_login_host(lab, shown[0]).count("loss=1") == 2


@shows("checks", "--level full", "--save-evidence")
def test_checks_and_reports(me, lab, shown):
    for own, edits in zip(shown, ({"gpu.compute": "host.cpus"}, {}), strict=True):
        printed = me.types(own, me.site, edits)
        assert re.search(r"All \d+ checks passed|Checks: \d+ passed", printed)
    assert all(
        "net.mtu.path" in (me.site / name).read_text() for name in ("report.html", "monday.html")
    )


@shows("api", "hpcdeploy.load")
def test_the_python_api_mends_drift_and_removes_nothing_unasked(me, lab, shown):
    lab.sh("gpu02", "chmod 600 /etc/hpcdeploy/site.json")
    assert (
        "pass net.mtu.path"
        in run(me.venv / "bin/python", "-c", shown[0].text, cwd=me.site, env=me.variables).stdout
    )
    assert lab.sh("gpu02", "stat -c %a /etc/hpcdeploy/site.json") == "644"
    with (
        lab.edited(("  ada: {uid: 2001}", "  bob: {uid: 2002}")),
        pytest.raises(hpcdeploy.BadInput, match="yes=True"),
    ):
        hpcdeploy.apply(hpcdeploy.load(lab.file))


@shows("changing", "$ hpcdeploy plan", "hpcdeploy rollback")
def test_a_change_and_the_way_back(me, lab, shown):
    change, back = shown
    with lab.edited(("{uid: 2001}", "{uid: 2001, shell: /bin/sh}")):
        assert "shell /bin/bash -> /bin/sh" in me.types(change, me.site)
        assert "gpu[01-03]" in me.types(back, me.site, {"--show 12": "--show 1"})
    lab.assert_in_step()


@shows("README", "--discover")
@shows("importing", "--from-slurm")
def test_a_running_cluster_is_imported_and_checked(me, lab, shown, tmp_path):
    (tmp_path / "slurm.conf").write_text(lab.sh("head1", "cat /etc/slurm/slurm.conf"))
    prefix = (*NO_ROUTE, "env", f"PATH={lab.ssh_wrapper(tmp_path / 'bin')}:{me.variables['PATH']}")
    edits = {
        "README": {"gpu[01-16]": "gpu[01-04]"},
        "importing": {"/etc/slurm": shlex.quote(str(tmp_path))},
    }
    for own in shown:
        (folder := tmp_path / own.page).mkdir()
        assert_passed(me.types(own, folder, edits[own.page], prefix), "scheduler.job")
