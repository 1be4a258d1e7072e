import inspect
import re
import runpy
import sys

import hpcdeploy
from hpcdeploy.checks.engine.registry import all_checks
from hpcdeploy.deploy import support
from hpcdeploy.spec import loader
from tests import surface
from tests.containers import make_keys
from tests.docs import test_walk
from tests.docs.blocks import BLOCKS, PAGES, block
from tests.support import ROOT, run


def test_the_reference_is_what_the_models_say():
    assert (ROOT / "docs/reference.md").read_text() == run(
        sys.executable, ROOT / "docs/reference.py"
    ).stdout


def test_the_table_of_checks_is_what_they_declare():
    generator = runpy.run_path(ROOT / "docs/check_table.py")
    assert (ROOT / "docs/checks.md").read_text() == generator["page"](), "Run `make docs`."
    assert all(f"| `{check}` |" in generator["page"]() for check in all_checks())


def test_the_walk_runs_every_block_of_commands():
    marks = [
        mark
        for test in vars(test_walk).values()
        if inspect.isfunction(test)
        for mark in getattr(test, "pytestmark", ())
    ]
    walked = {
        block(mark.args[0], cue) for mark in marks if mark.name == "shows" for cue in mark.args[1:]
    }
    assert walked == {found for found in BLOCKS if found.language not in ("yaml", "toml", "text")}


def test_every_command_that_is_shown_is_one_that_the_program_takes():
    shells = [found for found in BLOCKS if found.language in ("sh", "console")]
    calls = [
        words for found in shells for line, _ in found.commands() for words in surface.calls(line)
    ]
    assert len(calls) > 30
    for words in calls:
        surface.parse(words)


def test_the_guides_file_is_valid_as_it_is_shown(tmp_path):
    make_keys(tmp_path, "signing")
    file = tmp_path / "cluster.yaml"
    file.write_text(block("guide-admin", "name: birch").text + block("images", "registry:").text)
    cluster, warnings = loader.load(file)
    assert (len(cluster.hosts), warnings, support.unsupported(cluster)) == (4, [], [])


def test_the_readmes_file_is_valid_as_it_is_shown(tmp_path):
    (tmp_path / "cluster.yaml").write_text(block("README", "name: cedar").text)
    cluster, warnings = loader.load(tmp_path / "cluster.yaml")
    assert (len(cluster.hosts), warnings, support.unsupported(cluster)) == (17, [], [])


def test_the_api_page_gives_each_functions_real_signature():
    for function in filter(
        inspect.isfunction, (getattr(hpcdeploy, name) for name in hpcdeploy.__all__)
    ):
        signature = inspect.signature(function)
        bare = inspect.Signature(
            [p.replace(annotation=p.empty) for p in signature.parameters.values()]
        )
        assert f"`{function.__name__}{bare}`".replace("'", '"') in PAGES["api"].read_text()


def test_every_link_leads_to_a_file_and_a_heading():
    for page in PAGES.values():
        for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            file = page.parent / target if target else page
            assert file.exists(), (page.name, target)
            titles = re.findall(r"(?m)^#+ (.*)", file.read_text()) if heading else [""]
            assert heading in [
                re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles
            ], (
                page.name,
                heading,
            )
