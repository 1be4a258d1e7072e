import pytest

from hpcdeploy.base.problems import BadInput
from hpcdeploy.catalog import recipes
from hpcdeploy.envs import smoke
from hpcdeploy.envs.request import request

RECIPE = (
    "version: 1\ndescription: Molecules\npackages: [python=3.10]\ncpu: gromacs\n"
    "cuda: ['gromacs * *cuda*']\n"
)


@pytest.fixture
def own(tmp_path):
    def own(text):
        (tmp_path / "md").mkdir(exist_ok=True)
        (tmp_path / "md/recipe.yaml").write_text(text)
        (tmp_path / "md/smoke.py").write_text("print('folds')\n")

    return own


@pytest.mark.parametrize("name", recipes.recipe_names())
def test_each_recipe_has_a_cuda_form_and_a_smoke_test(load, name):
    cluster = load(f"environments: {{e: {{recipe: {name}, cuda: 12}}}}")
    assert any("cuda" in spec for spec in request(cluster, "e").targets[0].specs[1:])
    compile(smoke.programs(cluster, "e")[1], name, "exec")


def test_a_sites_own_recipe_is_a_folder(load, own):
    own(RECIPE)
    cluster = load("environments: {a: {recipe: ./md, cuda: none}, b: {recipe: md/, cuda: 12}}")
    assert request(cluster, "a").targets[0].specs == ("gromacs", "python=3.10")
    assert request(cluster, "b").targets[0].specs == (
        "cuda-version 12.*",
        "gromacs * *cuda*",
        "python=3.10",
    )
    assert smoke.programs(cluster, "a")[1] == "print('folds')\n"


@pytest.mark.parametrize(
    ("text", "line", "said"),
    [
        (RECIPE.replace("packages", "pakages"), 3, "Did you mean 'packages'?"),
        (RECIPE.replace("version: 1", "version: 2") + "new: key\n", 1, "Upgrade hpcdeploy."),
        (RECIPE.replace("version: 1\n", ""), 1, "'version' is required"),
        (RECIPE + "cpu: other\n", 6, "given twice"),
        (RECIPE + "mpi: intel\n", 6, "'openmpi' or 'mpich'"),
        ("- numpy\n", 1, "not a recipe"),
    ],
)
def test_a_mistake_in_it_is_told_at_its_line(errors, own, tmp_path, text, line, said):
    own(text)
    (found,) = errors("environments: {e: {recipe: ./md, cuda: none}}")
    assert (found.file, found.line) == (str(tmp_path / "md/recipe.yaml"), line)
    assert said in str(found)


def test_a_bad_package_in_it_is_told_at_its_line(load, own):
    own(RECIPE.replace("python=3.10", "'python >>= 3'"))
    with pytest.raises(BadInput, match=r"md/recipe.yaml:3: packages.0"):
        request(load("environments: {e: {recipe: ./md, cuda: none}}"), "e")


def test_it_needs_a_smoke_test_and_a_slash(errors, own, tmp_path):
    own(RECIPE)
    assert (
        errors("environments: {e: {recipe: md, cuda: none}}")[0].remedy == "Write your own as ./md."
    )
    (tmp_path / "md/smoke.py").unlink()
    assert "needs a smoke.py" in errors("environments: {e: {recipe: ./md, cuda: none}}")[0].remedy
