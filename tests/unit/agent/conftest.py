import json
import os
from types import SimpleNamespace

import pytest

from hpcdeploy.components import jobs
from hpcdeploy.components.component import Site
from hpcdeploy.state.resources import File
from tests.support import run


@pytest.fixture
def user(load, tmp_path):
    """Puts a cluster's files into a prefix, and gives a function that runs its command."""

    def user(text):
        prefix, cluster = (
            tmp_path / "prefix",
            load(f"{text}\n    software: {{prefix: {tmp_path}/prefix}}"),
        )
        locks = {
            name: SimpleNamespace(
                package=[SimpleNamespace(name=package) for package in environment.packages]
            )
            for name, environment in cluster.spec.environments.items()
        }
        for folder in ("bin", "activate", "libexec/python", "python"):
            (prefix / folder).mkdir(parents=True, exist_ok=True)
        for file in jobs.jobs.wants(
            Site(cluster, locks), cluster.controller or cluster.hosts["localhost"]
        ):
            if isinstance(file, File) and file.name.startswith(str(prefix)):
                (prefix / file.name).write_bytes(file.content)
                (prefix / file.name).chmod(file.mode)
        (prefix / "activate/torch").write_text("export LOADED=torch\n")

        def command(line, *words, code=0, cwd=tmp_path, **more):
            variables = {
                "PATH": "/usr/bin:/bin",
                "HOME": str(tmp_path),
                "CUDA_VISIBLE_DEVICES": f"a{os.getpid()},b{os.getpid()}",
            }
            done = run(
                prefix / "bin/hpcdeploy",
                *line.split(),
                *words,
                code=code,
                cwd=cwd,
                env=variables | more,
            )
            assert "Traceback" not in done.stderr
            return json.loads(done.stdout) if "--json" in line.partition(" -- ")[0] else done.stdout

        return command

    return user
