"""Images that are made of a cached layer and a top."""

import os
import random
import shutil
from types import SimpleNamespace

import pytest

from hpcdeploy.envs import cache
from hpcdeploy.images import squashfs, workshop
from tests import containers
from tests.containers import LOGIN, UNPRIVILEGED, with_apptainer
from tests.install.images import apptainer, sha256
from tests.install.test_projects import BUILD, write
from tests.support import hpcdeploy, needs_root, run

pytestmark = [needs_root, pytest.mark.slow]

FILE = """\
version: 1
name: paper
os: debian-12
environments:
  paper: {file: project/pyproject.toml, cuda: none}
images:
  build:
    paper: {environment: paper, base: base, files: {/opt/app: ./app}}
"""
PROJECT = (
    f'{BUILD}[project]\nname = "paper"\nversion = "1"\nrequires-python = "==3.12.*"\n'
    'scripts = {paper = "paper:main"}\n[tool.setuptools]\npy-modules = ["paper"]\n'
)


def test_two_joined_file_systems_hold_what_one_of_both_trees_holds(tmp_path):
    """With folders too long for one run or block, and names that are no text."""
    chance = random.Random(0)
    for side in ("lower", "upper"):
        for folder in ("", "both", "both/deep", side, f"both/{side}"):
            (tmp_path / side / folder).mkdir(parents=True)
            for number in range(chance.choice([3, 700])):
                name = os.fsdecode(chance.choice([b"a", b"\xff", b"Z" * 200])) + f"{number}{side}"
                (tmp_path / side / folder / name).write_bytes(chance.randbytes(number))
        (tmp_path / side / f"empty {side}").mkdir()
        (tmp_path / side / f"link {side}").symlink_to("both/deep")
        (tmp_path / side / f"large {side}").write_bytes(chance.randbytes(2**20 + 5))
        (tmp_path / side / f"holes {side}").write_bytes(bytes(2**20) + b"end")
        (tmp_path / side / f"holes {side}").chmod(0o755)
        shutil.copytree(tmp_path / side, tmp_path / "expected", symlinks=True, dirs_exist_ok=True)
    options = {"cwd": tmp_path, "env": with_apptainer()}
    run("mksquashfs", "lower", "lower.sqfs", *workshop.PACKING, *squashfs.AS_LOWER, **options)
    run("mksquashfs", "upper", "upper.sqfs", *workshop.PACKING, *squashfs.AS_UPPER, **options)
    with open(tmp_path / "lower.sqfs", "rb") as lower, open(tmp_path / "upper.sqfs", "rb") as upper:
        joined = squashfs.Joined(squashfs.FileSystem(lower), squashfs.FileSystem(upper))
        (tmp_path / "joined").write_bytes(b"".join(joined.pieces()))
        with pytest.raises(squashfs.Overlap):
            squashfs.Joined(squashfs.FileSystem(upper), squashfs.FileSystem(upper))
    assert (tmp_path / "joined").stat().st_size == joined.size

    run("mkdir", "kernel", "fuse", **options)
    script = """
        unsquashfs -quiet -dest unpacked joined
        mount -o loop,ro joined kernel
        squashfuse_ll joined fuse
        trap 'umount fuse' EXIT
        list() { (cd $1; find . -printf '%p %y %m %n\\n' | sort); }
        for read in unpacked kernel fuse; do
          diff -r --no-dereference expected $read
          diff <(list expected) <(list $read)
        done
    """
    run("unshare", "--mount", "bash", "-ec", script, **options)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A repository, and a cache with its layer."""
    folder = tmp_path_factory.mktemp("first")
    containers.make_base(folder / "base")
    write(folder / "project", pyproject__toml=PROJECT, paper__py="def main(): print('code 1')")
    write(folder / "app", data="data 1")
    write(folder, cluster__yaml=FILE)
    hpcdeploy("lock", "cluster.yaml", cwd=folder)
    make_site(folder).build()
    return folder


def make_site(folder):
    own = folder / "cache/hpcdeploy"
    own.mkdir(parents=True, exist_ok=True)
    for name in ("packages", "tools", "uv"):
        (cache.folder() / name).mkdir(exist_ok=True)
        if not (own / name).exists():
            (own / name).symlink_to(cache.folder() / name)
    image = folder / "paper.sif"

    def build(**options):
        variables = os.environ | LOGIN | {"XDG_CACHE_HOME": str(own.parent)}
        command = ("image", "build", "cluster.yaml", "-o", ".", "--no-https")
        done = hpcdeploy(*command, cwd=folder, env=variables, **options)
        return done.stdout + done.stderr

    def from_nothing(**options):
        shutil.rmtree(own / "layers")
        image.unlink()
        assert "Reusing" not in build(**options)
        return sha256(image)

    def edit(old, new):
        (folder / "cluster.yaml").write_text(FILE.replace(old, new))

    return SimpleNamespace(
        folder=folder,
        image=image,
        layers=own / "layers",
        build=build,
        from_nothing=from_nothing,
        edit=edit,
        shell=lambda script: apptainer("exec", image, "sh", "-c", script, cwd="/"),
    )


@pytest.fixture
def site(first, tmp_path):
    return make_site(shutil.copytree(first, tmp_path / "clone", symlinks=True))


def test_after_an_edit_the_layer_is_reused_and_the_bytes_are_those_from_nothing(site, tmp_path):
    write(site.folder / "project", paper__py="def main(): print('code 2')")
    write(site.folder / "app", data="data 2")
    assert "Reusing" in site.build()
    edited = sha256(site.image)
    for flags in ((), ("--unsquash",)):
        command = ("apptainer", "exec", *flags, site.image, "sh", "-c", "paper; cat /opt/app/data")
        said = run(*UNPRIVILEGED, *command, cwd="/", env=with_apptainer()).stdout
        assert said == "code 2\ndata 2"
    assert "paper.cpython-312.pyc" in site.shell("ls /opt/env/lib/python3.12/site-*/__pycache__")
    key, public = containers.make_keys(tmp_path, "site")
    apptainer("sign", "--key", key, site.image)
    apptainer("verify", "--key", public, site.image)

    # As in a CI job that can mount nothing.
    hide = ("unshare", "--mount", "sh", "-c", 'mount --bind /dev/null /dev/fuse; exec "$@"', "-")
    site.image.unlink()
    assert "Reusing" in site.build(prefix=(*hide, *UNPRIVILEGED))
    assert sha256(site.image) == edited == site.from_nothing(prefix=UNPRIVILEGED, umask=0o077)


def test_a_project_that_no_longer_imports_keeps_the_old_image(site):
    before = sha256(site.image)
    write(site.folder / "project", paper__py="raise SystemExit('a broken project')")
    said = site.build(code=1)
    assert ("a broken project" in said, "Mend the project's code" in said) == (True, True)
    assert sha256(site.image) == before


def test_a_damaged_layer_is_made_again(site):
    before = sha256(site.image)
    layer = max(site.layers.iterdir(), key=os.path.getsize)
    with layer.open("r+b") as file:
        file.seek(2**20)
        file.write(b"damage")
    site.image.unlink()
    assert "Reusing" not in site.build()
    assert sha256(site.image) == before


def test_a_file_that_takes_anothers_place_is_tested_and_leaves_nothing_of_the_other(site):
    site.edit("/opt/app: ./app", "/bin/sed: app/data")
    assert "Reusing" in site.build()
    assert site.shell("cat /bin/sed; echo; paper") == "data 1\ncode 1\n"
    site.edit("/opt/app: ./app", "/bin/dash: app/data")
    assert "The smoke test failed" in site.build(code=1)


def test_own_steps_run_again_on_the_layer_and_give_the_bytes_from_nothing(site):
    site.edit("./app}", "./app}, run: ['paper | cat - /opt/app/data > /opt/app/made']")
    site.build()
    write(site.folder / "app", data="data 2")
    assert "Reusing" in site.build()
    assert site.shell("cat /opt/app/made") == "code 1\ndata 2"
    assert sha256(site.image) == site.from_nothing()


def test_python_runs_the_modules_that_own_steps_have_patched(site):
    modules = "/opt/env/lib/python3.12/colorsys.py /opt/env/lib/python3.12/site-packages/paper.py"
    site.edit("./app}", f"./app}}, run: ['sed -i \"1i PATCHED = 1\" {modules}']")
    site.build()
    program = "import colorsys, paper; print(colorsys.PATCHED, paper.PATCHED)"
    assert site.shell(f"python -c '{program}'") == "1 1\n"


def test_a_base_whose_tag_has_moved_gets_a_new_layer(site, tmp_path):
    with containers.registry(tmp_path) as address:
        site.edit("base: base", f'base: "docker://{address}/debian:12"')
        for text, is_reused in (("old", False), ("old", True), ("new", False)):
            if not is_reused:
                write(site.folder / "base/etc", release=text)
                containers.push_docker_image(site.folder / "base", address, "debian", "12")
            site.image.unlink()
            assert ("Reusing" in site.build()) == is_reused
            assert site.shell("cat /etc/release") == text
