import json
import os

import pytest

from tests.compat import release
from tests.regressions.site import FILE, Site
from tests.support import hpcdeploy, run

KEYS = ("first", "second", "third")


@pytest.fixture(scope="session")
def variables(tmp_path_factory):
    """Those of the commit that COMMIT names, or else of the working tree."""
    if commit := os.environ.get("COMMIT"):
        return release.install(commit, tmp_path_factory.mktemp("commit"))
    return dict(os.environ)


@pytest.fixture(scope="session")
def keys(tmp_path_factory):
    """The file of each private key, and its public key as a cluster file has it."""
    folder = tmp_path_factory.mktemp("keys")
    for name in KEYS:
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", name, "-f", folder / name)
    return {
        name: (folder / name, json.dumps((folder / f"{name}.pub").read_text().strip()))
        for name in KEYS
    }


@pytest.fixture(scope="session")
def deployed(tmp_path_factory, variables, keys):
    text = FILE
    for name, (_, public) in keys.items():
        text = text.replace(f"*{name}", public)
    with Site(tmp_path_factory.mktemp("site"), text, variables) as site:
        site.deploy()
        for name, (private, _) in keys.items():
            site.sh("head1", f"umask 077; cat > /root/{name}", input=private.read_text())
        site.save()
        yield site


@pytest.fixture
def site(deployed):
    """Slurm with accounts and two users, as the first apply left it."""
    deployed.restore()
    deployed.wait_until("head1", "sacctmgr -n show cluster | grep -q site")
    deployed.wait_until("head1", "sinfo -hN -o %T | grep -cx idle | grep -qx 2")
    return deployed


@pytest.fixture
def offline(tmp_path, variables):
    """Runs a command that reaches no host on a cluster file with the given text."""

    def offline(text, command, *arguments):
        (tmp_path / "cluster.yaml").write_text(text)
        words = (command, "cluster.yaml", *arguments, "--json")
        return json.loads(hpcdeploy(*words, code=None, env=variables, cwd=tmp_path).stdout)

    return offline
