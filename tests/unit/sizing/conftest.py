import json

import pytest

from hpcdeploy.cli.app import run


@pytest.fixture
def fit(capsys, tmp_path):
    """Runs `fit --json` in this process. A dict stands for a config.json."""

    def fit(model, flags="", code=0):
        if isinstance(model, dict):
            (tmp_path / "config.json").write_text(json.dumps(model, indent=1))
            model = tmp_path
        assert run(["fit", str(model), *flags.split(), "--json"]) == code, capsys.readouterr()
        return json.loads(capsys.readouterr().out)

    return fit
