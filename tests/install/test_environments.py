"""Real installs on this machine: Python and the installer from conda-forge, and our own packages
beside them.
"""

import os
import shutil

import pytest

from tests.channel import package, write_channel, write_wheel
from tests.containers import program_from_conda_forge
from tests.support import BIN, changes, checks, finding, hpcdeploy, hpcdeploy_json, problem, run

FILE = """\
version: 1
name: here
connection: local
become: false
nodes: {{here: {{hosts: localhost}}}}
software: {{prefix: software, channels: [./channel, conda-forge]}}
environments: {{e: {{{environment}}}}}
"""
MODULE = "lib/python3.12/site-packages/greeting.py"
ACTIVATION = (
    'export GREETING="it\'s $CONDA_PREFIX"; '
    '[[ -n $BASH ]] && export GREETING_PATH="/extra:$GREETING_PATH"\n'
)


@pytest.mark.slow
def test_a_version_that_fails_its_smoke_test_never_replaces_the_one_in_use(tmp_path):
    def greeting(version, source):
        files = {MODULE: source, "etc/conda/activate.d/greeting.sh": ACTIVATION}
        return package("greeting", version, depends=["python 3.12.*"], files=files)

    def apply(version, **options):
        (tmp_path / "cluster.yaml").write_text(
            FILE.format(environment=f"packages: greeting={version}")
        )
        hpcdeploy("lock", "cluster.yaml", cwd=tmp_path)
        return hpcdeploy_json("apply", "cluster.yaml", cwd=tmp_path, **options)

    def in_use():
        script = (
            '. software/activate/e; python -c "import greeting"; '
            'echo "${GREETING%% /*} $GREETING_PATH"'
        )
        return run("dash", "-ec", f"GREETING_PATH=/mine; {script}", cwd=tmp_path).stdout

    versions = [
        greeting("1", "print('one')"),
        greeting("2", "raise SystemExit('broken')"),
        greeting("3", "print(3)"),
    ]
    write_channel(tmp_path / "channel", versions)
    apply("1")
    assert in_use() == "one\nit's /extra:/mine\n"
    (first,) = (tmp_path / "software/envs/e").glob("[!.]*")

    document = apply("2", code=1)
    assert "broken" in problem(document, "failed")["message"]
    assert changes(document, status="failed") == {"command:install e": ["localhost"]}
    assert in_use().startswith("one\n")

    apply("3")
    assert in_use().startswith("3\n")
    assert run(first / "bin/python", "-c", "import greeting").stdout == "one\n"


def applied(folder, environment):
    write_channel(folder / "channel", [])
    (folder / "cluster.yaml").write_text(FILE.format(environment=environment))
    return hpcdeploy_json("apply", folder / "cluster.yaml")


# Each learns y = 3x + 1, and prints the line that it found.
TRAINING = {
    "pytorch": """
import torch, torchmetrics
x, model = torch.linspace(-1, 1, 64)[:, None], torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
for _ in range(200):
    optimizer.zero_grad()
    torchmetrics.functional.mean_squared_error(model(x), 3 * x + 1).backward()
    optimizer.step()
print(round(model.weight.item(), 2), round(model.bias.item(), 2))
""",
    "tensorflow": """
import keras, numpy
x, model = numpy.linspace(-1, 1, 64)[:, None], keras.Sequential([keras.layers.Dense(1)])
model.compile(keras.optimizers.SGD(0.3), "mse")
model.fit(x, 3 * x + 1, batch_size=8, epochs=25, verbose=0)
print(*(round(weights.item(), 2) for weights in model.get_weights()))
""",
}


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "more"), [("pytorch", "pip: torchmetrics"), ("tensorflow", "")])
def test_a_framework_installs_and_trains_a_model(tmp_path, recipe, more):
    assert checks(applied(tmp_path, f"recipe: {recipe}, {more}"), "pass")["env.smoke"] == [
        "localhost"
    ]
    trained = run(
        "sh", "-ec", ". software/activate/e; python -", input=TRAINING[recipe], cwd=tmp_path
    )
    assert trained.stdout == "3.0 1.0\n"
    shutil.rmtree(tmp_path / "software")


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe", ["jax", "pytensor", "mpi", "mpi, packages: mpich", "cuda-dev, cuda: 12"]
)
def test_a_recipe_installs_and_computes(tmp_path, recipe):
    assert checks(applied(tmp_path, f"recipe: {recipe}"), "pass")["env.smoke"] == ["localhost"]
    shutil.rmtree(tmp_path / "software")


@pytest.mark.slow
def test_conda_lock_and_micromamba_install_the_lock_with_its_wheels(tmp_path):
    write_channel(tmp_path / "channel", [])
    (tmp_path / "cluster.yaml").write_text(
        FILE.format(environment="packages: python=3.12, pip: colorlog")
    )
    hpcdeploy("lock", tmp_path / "cluster.yaml")
    lock, micromamba = (
        tmp_path / "locks/here/e.conda-lock.yml",
        program_from_conda_forge("micromamba", tmp_path),
    )
    variables = os.environ | {"HOME": str(tmp_path), "MAMBA_ROOT_PREFIX": str(tmp_path / "root")}
    run(micromamba, "create", "--yes", "--prefix", tmp_path / "one", "--file", lock, env=variables)
    run(
        BIN / "conda-lock",
        "install",
        "--conda",
        micromamba,
        "--prefix",
        tmp_path / "two",
        lock,
        env=variables,
    )
    for prefix in ("one", "two"):
        run(tmp_path / prefix / "bin/python", "-c", "import colorlog")
        assert not (tmp_path / prefix / "bin/micromamba").exists()


@pytest.mark.slow
def test_a_wheel_never_replaces_what_conda_holds_under_another_name(tmp_path):
    metadata = {
        "lib/python3.12/site-packages/greeting-1.dist-info/METADATA": "Name: Greeting\nVersion: 1\n"
    }
    write_channel(
        tmp_path / "channel",
        [package("hello-base", "1", depends=["python 3.12.*"], files=metadata)],
    )
    write_wheel(tmp_path / "wheels", "greeting", "2")
    environment = "packages: hello-base, pip: [--no-index, --find-links wheels, greeting]"
    (tmp_path / "cluster.yaml").write_text(FILE.format(environment=environment))
    document = hpcdeploy_json("apply", tmp_path / "cluster.yaml", "--no-validate", code=1)
    assert "pip would replace conda's greeting" in problem(document, "failed")["message"]


def test_an_example_that_would_fall_back_to_the_cpu_fails_on_a_gpu_host(tmp_path):
    # A file stands in for the GPU. Like a framework, the example does not mind when it is gone.
    gpu, recipe = tmp_path / "gpu", tmp_path / "own"
    (recipe / "examples").mkdir(parents=True)
    (recipe / "recipe.yaml").write_text("version: 1\ndescription: Ours\npackages: python=3.12\n")
    use = (
        f"print('used', file=open(os.open({str(gpu)!r}, os.O_WRONLY | os.O_APPEND), "
        "'w'), flush=True)"
    )
    (recipe / "smoke.py").write_text(
        f"import os, sys\nif sys.argv[1] == 'cuda':\n    {use}\nprint('works')\n"
    )
    (recipe / "examples/train.py").write_text("print('trained')\n")
    write_channel(tmp_path / "channel", [])
    file, text = tmp_path / "cluster.yaml", FILE.format(environment="recipe: ./own, cuda: 12")
    file.write_text(
        text.replace("localhost", "localhost, gpus: {model: t4, count: 1}")
        + "nvidia: {driver: 580}\n"
    )
    hpcdeploy("apply", file, "--no-validate")

    document = hpcdeploy_json("validate", file, "--only", "env", "--level", "full", code=1)
    assert checks(document, "fail").keys() == {"env.smoke", "env.examples"}
    assert str(gpu) in finding(document, "env.examples")["message"]
    assert "gpu.driver" in finding(document, "env.smoke")["remedy"]
    gpu.touch()
    gpu.chmod(0o666)
    (recipe / "examples/tune.py").write_text("print('tuned')\n")
    assert "env.examples" in checks(
        hpcdeploy_json("validate", file, "--only", "env.examples"), "pass"
    )
    assert gpu.read_text() == "used\n"
    gpu.unlink()
    file.write_text(text)
    assert "env.examples" in checks(
        hpcdeploy_json("validate", file, "--only", "env.examples"), "pass"
    )
