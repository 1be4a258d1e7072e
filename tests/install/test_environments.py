"""Real installs on this machine: Python and the installer from conda-forge, and our own packages beside them."""

import pytest

from tests.channel import package, write_channel
from tests.support import changes, checks, hpcdeploy, hpcdeploy_json, problem, run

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
ACTIVATION = 'export GREETING="it\'s $CONDA_PREFIX"; [[ -n $BASH ]] && export GREETING_PATH="/extra:$GREETING_PATH"\n'


def test_a_version_that_fails_its_smoke_test_never_replaces_the_one_in_use(tmp_path):
    def greeting(version, source):
        files = {MODULE: source, "etc/conda/activate.d/greeting.sh": ACTIVATION}
        return package("greeting", version, depends=["python 3.12.*"], files=files)

    def apply(version, **options):
        (tmp_path / "cluster.yaml").write_text(FILE.format(environment=f"packages: greeting={version}"))
        hpcdeploy("lock", "cluster.yaml", cwd=tmp_path)
        return hpcdeploy_json("apply", "cluster.yaml", cwd=tmp_path, **options)

    def in_use():
        script = '. software/activate/e; python -c "import greeting"; echo "${GREETING%% /*} $GREETING_PATH"'
        return run("dash", "-ec", f"GREETING_PATH=/mine; {script}", cwd=tmp_path).stdout

    versions = [greeting("1", "print('one')"), greeting("2", "raise SystemExit('broken')"), greeting("3", "print(3)")]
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


@pytest.mark.slow
def test_the_tensorflow_recipe_installs_and_computes(tmp_path):
    write_channel(tmp_path / "channel", [])
    (tmp_path / "cluster.yaml").write_text(FILE.format(environment="recipe: tensorflow"))
    assert checks(hpcdeploy_json("apply", tmp_path / "cluster.yaml"), "pass")["env.smoke"] == ["localhost"]
