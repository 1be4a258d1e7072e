import contextlib
import os
import re
import subprocess

import pytest

from hpcdeploy.agent.probe.system import Machine
from hpcdeploy.cli import app
from hpcdeploy.importers.this_machine import cluster_file
from hpcdeploy.spec import loader
from tests import surface
from tests.support import BIN, NO_ROUTE, ROOT, hpcdeploy, hpcdeploy_json, problem, run

CLUSTER = "os: debian-12\nnodes: {a: {hosts: 'a[1-2]'}}\n"
PROBLEM_KEYS = {"severity", "code", "file", "line", "path", "message", "remedy"}


@pytest.mark.parametrize(
    "command",
    [
        ["lint"],
        ["lock"],
        ["render", "-o", "out"],
        ["plan"],
        ["apply"],
        ["rollback"],
        ["validate"],
        ["lab", "up"],
    ],
)
def test_bad_input_exits_2_with_every_problem_and_writes_nothing(write, tmp_path, command):
    file = write(f"{CLUSTER}user: {{}}\nvariables: {{1x: y}}")
    document = hpcdeploy_json(*command, file, code=2, cwd=tmp_path, prefix=NO_ROUTE)
    assert [(p["file"], p["line"]) for p in document["problems"]] == [
        (str(file), 5),
        (str(file), 6),
    ]
    assert all(p.keys() == PROBLEM_KEYS and p["remedy"] for p in document["problems"])
    assert list(tmp_path.iterdir()) == [file]


def test_json_for_a_reader_that_has_gone_keeps_the_exit_code_and_gives_no_traceback(write):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as output:
        command = [BIN / "hpcdeploy", "lint", write("oss: debian-12"), "--json"]
        done = subprocess.run(command, stdout=output, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (2, b"")


def test_text_goes_to_standard_error(write):
    done = hpcdeploy("lint", write("oss: debian-12"), code=2)
    assert done.stdout == ""
    assert done.stderr.endswith("cluster.yaml:3: oss: Unknown key 'oss'. Did you mean 'os'?\n")


@pytest.mark.parametrize(
    "arguments",
    [
        ["plan", "--limit", ""],
        ["plan", "--limit", "a3"],
        ["apply", "--adopt", "slurm"],
        ["apply", "--wait", "10"],
        ["apply", "--batch", "0"],
        ["rotate-key"],
        ["validate", "--only", "x"],
        ["lint", "--what"],
    ],
)
def test_bad_arguments_exit_2_with_a_document(write, arguments):
    assert problem(hpcdeploy_json(*arguments, write(CLUSTER), code=2, prefix=NO_ROUTE), "usage")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["plan"], "`hpcdeploy plan cluster.yaml --diff`. See `hpcdeploy plan --help`."),
        (["node"], "Choose from drain, resume"),
        (["init", "--lab"], "Use it with --discover."),
        (["init", "--lab", "--discover", "a1"], "No lab is up for a file in"),
    ],
)
def test_a_mistake_says_what_to_type(arguments, said, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert app.run(arguments) == 2
    assert said in capsys.readouterr().err


def test_the_help_names_every_command_and_the_manual(capsys):
    app.run(["--help"])
    shown = capsys.readouterr().out
    assert {name.split()[0] for name in surface.commands()} <= set(re.findall(r"\n  (\S+)", shown))
    assert all((ROOT / page).exists() for page in re.findall(r"\S+\.md", shown) or ["no page"])


def test_a_missing_file_is_named(tmp_path):
    assert problem(hpcdeploy_json("lint", tmp_path / "no.yaml", code=2), "unreadable")[
        "file"
    ].endswith("no.yaml")


def test_what_a_lock_would_leave_out_is_refused(write, tmp_path):
    (tmp_path / "environment.yml").write_text(
        "channels: [c]\ndependencies:\n  - pip:\n    - -e hg+https://example.org/x#egg=x"
    )
    file = write(f"{CLUSTER}environments: {{e: {{file: environment.yml}}}}")
    for command in ("lint", "lock"):
        found = problem(hpcdeploy_json(command, file, code=2, prefix=NO_ROUTE), "unlockable")
        assert (found["file"], found["line"]) == (str(tmp_path / "environment.yml"), 4)


def test_hosts_that_cannot_be_reached_are_named_and_are_never_unchanged(write):
    file = write("os: debian-12\nssh: {host: 127.0.0.1}\nnodes: {a: {hosts: 'a[1-2]'}}")
    document = hpcdeploy_json("plan", file, "--exit-code", code=1, prefix=NO_ROUTE)
    assert document["unreachable"] == ["a1", "a2"]
    assert "Cannot reach a[1-2]" in problem(document, "unreachable")["message"]


def test_hosts_that_are_unreachable_for_one_cause_share_a_finding(write):
    file = write(
        "networks: {n: {subnet: 192.0.2.0/24}}\n"
        "nodes: {a: {hosts: 'a[1-2]', addresses: {n: 192.0.2.0 + n}}}"
    )
    document = hpcdeploy_json("validate", file, "--only", "host", code=1, prefix=NO_ROUTE)
    found = [check for check in document["checks"] if check["id"] == "host.reachable"]
    assert [check["hosts"] for check in found] == [["a1", "a2"]]


def test_render_replaces_its_own_folder_and_no_other(write, tmp_path):
    file, out = write(CLUSTER), tmp_path / "out"
    hpcdeploy("render", file, "-o", out)
    (out / "ansible/roles/old").mkdir()
    hpcdeploy("render", file, "-o", out)
    assert not (out / "ansible/roles/old").exists()
    (tmp_path / "ansible").mkdir()
    (tmp_path / "ansible/site.yml").write_text("mine")
    hpcdeploy("render", file, "-o", tmp_path, code=2)
    assert (tmp_path / "ansible/site.yml").read_text() == "mine"


def test_init_describes_this_machine_and_overwrites_nothing(tmp_path):
    hpcdeploy("init", cwd=tmp_path, env={**os.environ, "HOME": str(tmp_path)})
    file = tmp_path / "cluster.yaml"
    cluster, warnings = loader.load(file)
    assert (cluster.connection, cluster.spec.become, warnings) == ("local", False, [])
    assert cluster.groups["here"].spec.cpus == os.cpu_count()
    file.write_text("mine")
    hpcdeploy("init", cwd=tmp_path, code=2)
    assert file.read_text() == "mine"


def test_init_declares_the_gpus_and_the_driver_that_it_finds(tmp_path):
    machine = Machine("arch", "", "aarch64", 8, 2**35, "me", "me", False)
    (tmp_path / "c.yaml").write_text(cluster_file(machine, "NVIDIA L4, 550.54.14\n" * 2))
    spec = loader.load(tmp_path / "c.yaml")[0].spec
    assert (spec.os, spec.arch, spec.nvidia.driver) == (None, "aarch64", "550")
    assert [(gpus.model, gpus.count) for gpus in spec.nodes["here"].gpus] == [("l4", 2)]


def test_the_lab_names_the_command_that_installs_what_it_lacks(monkeypatch, tmp_path):
    from hpcdeploy.lab import machine

    monkeypatch.setattr(machine, "search_path", lambda: str(tmp_path))
    with pytest.raises(
        Exception, match=r"apt-get install -y apt .*mmdebstrap openssh-client systemd-container"
    ):
        machine.require_programs()


def test_the_help_of_every_command_has_an_example_that_it_accepts(capsys):
    for command in ["", "image", "lab", *surface.commands()]:
        with contextlib.suppress(SystemExit):
            assert app.run([*command.split(), "--help"]) == 0
        _, example = " ".join(re.sub(r"(?<=\w)-\n\s*", "-", capsys.readouterr().out).split()).split(
            "Example: "
        )
        assert example.startswith(f"hpcdeploy {command}")
        for words in surface.calls(example):
            surface.parse(words)


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("va", ["validate"]),
        ("image pu", ["push", "pull"]),
        ("apply cluster.yaml --no", ["--no-validate"]),
        ("submit --env torch --gp", ["--gpus"]),
        ("submit --env torch -- python --g", []),
        ("job w", ["why", "wait"]),
    ],
)
def test_bash_completes_commands_and_flags(typed, offered):
    script = (
        'eval "$(hpcdeploy --show-completion)"; COMP_WORDS=(hpcdeploy "$@"); COMP_CWORD=$#\n'
        '_hpcdeploy_completion hpcdeploy; echo "${COMPREPLY[@]}"'
    )
    variables = {**os.environ, "PATH": f"{BIN}:{os.environ['PATH']}"}
    assert (
        run("bash", "-ec", script, "bash", *typed.split(), env=variables).stdout.split() == offered
    )
