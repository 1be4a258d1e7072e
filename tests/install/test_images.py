"""Real images of a small environment: built, signed, pushed to a registry on loopback, pulled and
run.
"""

import json
import os
import shutil
from types import SimpleNamespace

import pytest
import yaml

from hpcdeploy.images import templates
from tests import containers
from tests.channel import package, write_channel
from tests.containers import LOGIN, UNPRIVILEGED, with_apptainer
from tests.install.images import ACTIVATION, FILE, ODD, SMOKE, apptainer, assert_active, sha256
from tests.support import BIN, changes, hpcdeploy, hpcdeploy_json, needs_root, problem, run

pytestmark = needs_root


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A cluster file, and the image that it describes."""
    folder, shared = tmp_path_factory.mktemp("site"), tmp_path_factory.mktemp("shared")
    files = {
        "etc/conda/activate.d/greeting.sh": ACTIVATION,
        "bin/.greeting-post-link.sh": 'touch "$PREFIX/linked"',
    }
    channel = write_channel(shared / "channel", [package("greeting", "1", files=files)])
    containers.make_base(folder / "base")
    (folder / "recipe").mkdir()
    (folder / "recipe/smoke.py").write_text(SMOKE)
    (folder / "recipe/recipe.yaml").write_text(
        "version: 1\ndescription: Small {{ one }}\npackages: [python=3.12, greeting]\n"
        "pip: colorlog\n"
    )
    key, public = containers.make_keys(folder, "site")
    with containers.registry(shared) as address, pytest.MonkeyPatch.context() as patch:
        for name, value in LOGIN.items():
            patch.setenv(name, value)
        file = folder / "cluster.yaml"
        file.write_text(FILE.format(channel=channel, registry=address, odd=json.dumps(ODD)))
        (built,) = hpcdeploy_json("image", "build", file, "-o", folder / "images")["images"]
        image = folder / "images/small.sif"
        yield SimpleNamespace(
            folder=folder,
            file=file,
            image=image,
            built=built,
            address=address,
            key=key,
            public=public,
        )


@pytest.fixture(scope="module")
def pushed(site):
    return hpcdeploy_json(
        "image", "push", site.file, "-o", site.folder / "images", "--key", site.key
    )["images"][0]


def test_build_sign_push_pull_verify_and_exec(site, pushed, tmp_path):
    assert pushed["uri"] == site.built["uri"]
    assert sha256(site.image) == site.built["digest"] != pushed["digest"]
    done = hpcdeploy(
        "image", "pull", pushed["uri"], "--key", site.public, "--no-https", cwd=tmp_path
    )
    assert done.stdout == f"small.sif: pulled, signature verified, {pushed['digest']}\n"
    assert os.listdir(tmp_path) == ["small.sif"]
    assert sha256(tmp_path / "small.sif") == pushed["digest"]
    assert (
        apptainer("exec", tmp_path / "small.sif", "python", "-c", "import colorlog; print(6 * 7)")
        == "42\n"
    )

    listed = hpcdeploy_json("image", "list", f"oras://{site.address}/lab", "--no-https")["images"]
    assert pushed | {"file": None, "status": None, "signed": None} in listed


def test_another_folder_cache_user_and_umask_give_the_same_bytes(site, tmp_path):
    elsewhere = shutil.copytree(
        site.folder, tmp_path / "clone", symlinks=True, ignore=shutil.ignore_patterns("images")
    )
    variables = {
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
        "TZ": "Asia/Tokyo",
        "APPTAINERENV_PYTHONOPTIMIZE": "2",
    }
    options = {
        "prefix": ("taskset", "-c", str(min(os.sched_getaffinity(0))), *UNPRIVILEGED),
        "umask": 0o077,
    }
    built = hpcdeploy_json(
        "image",
        "build",
        "cluster.yaml",
        "-o",
        "a, b:c",
        cwd=elsewhere,
        env=os.environ | variables,
        **options,
    )
    assert built["images"][0]["uri"] == site.built["uri"]
    assert sha256(elsewhere / "a, b:c/small.sif") == site.built["digest"]


def test_an_image_whose_inputs_are_unchanged_is_not_built_again(site):
    before = site.image.stat().st_mtime_ns
    assert ": unchanged, " in hpcdeploy("image", "build", site.file, "-o", site.image.parent).stdout
    assert site.image.stat().st_mtime_ns == before


def test_the_environment_is_active_under_exec_run_and_shell_and_the_hosts_python_stays_out(
    site, tmp_path
):
    assert_active(site.image, tmp_path)


def test_the_image_carries_its_lock_sbom_labels_help_and_test(site):
    lock = (site.folder / "locks/site/small.conda-lock.yml").read_text()
    assert apptainer("exec", site.image, "cat", "/opt/image/env.conda-lock.yml") == lock
    (row,) = [
        line.split()
        for line in apptainer("sif", "list", site.image).splitlines()
        if "cyclonedx-json" in line
    ]
    listed = json.loads(apptainer("sif", "dump", row[0], site.image))["components"]
    locked = {
        entry["hash"]["sha256"]
        for entry in yaml.safe_load(lock)["package"]
        if entry["category"] == "main"
    }
    assert {part["hashes"][0]["content"] for part in listed if part["type"] == "library"} == locked
    assert "org.opencontainers.image.title: small\n" in apptainer("inspect", site.image)
    assert "python 3.12" in apptainer("inspect", "--helpfile", site.image)
    assert apptainer("test", site.image).endswith("computes 3 {{ on }} cpu\n")


def test_no_module_is_compiled_at_import(site):
    said = apptainer(
        "exec", site.image, "sh", "-c", "python -v -c 'import asyncio, colorlog, pip' 2>&1"
    )
    assert "colorlog/__pycache__" in said
    assert [
        line
        for line in said.splitlines()
        if line.startswith("# code object from") and line.endswith(".py")
    ] == []


def test_a_pull_that_fails_or_does_not_verify_leaves_no_file(site, pushed, tmp_path):
    _, stranger = containers.make_keys(tmp_path, "stranger")
    place, output = f"oras://{site.address}/lab/small", tmp_path / "out"
    output.mkdir()
    apptainer("push", "--no-https", site.image, f"{place}:unsigned")
    hpcdeploy("image", "pull", pushed["uri"], "--no-https", "-o", tmp_path / "changed.sif")
    with (tmp_path / "changed.sif").open("r+b") as stream:
        stream.seek(2**20)
        stream.write(b"changed")
    apptainer("push", "--no-https", tmp_path / "changed.sif", f"{place}:changed")

    def refused(uri, key, **options):
        document = hpcdeploy_json(
            "image", "pull", uri, "--no-https", "--key", key, cwd=output, code=1, **options
        )
        assert "swordfish" not in json.dumps(document)
        return document["problems"][0]["code"]

    assert refused(pushed["uri"], stranger) == "signature"
    assert refused(f"{place}:unsigned", site.public) == "signature"
    assert refused(f"{place}:absent", site.public) == "image"
    assert (
        refused(pushed["uri"], site.public, env=os.environ | {"APPTAINER_DOCKER_USERNAME": "other"})
        == "image"
    )
    assert os.listdir(output) == []
    (output / "small.sif").write_text("mine")
    assert refused(f"{place}:changed", site.public) == "signature"
    assert [path.read_text() for path in output.iterdir()] == ["mine"]


def test_a_push_that_the_site_could_not_verify_is_refused(site, tmp_path):
    stranger, _ = containers.make_keys(tmp_path, "stranger")
    push = ("image", "push", site.file, "-o", site.image.parent, "--tag", "refused")
    assert problem(hpcdeploy_json(*push, code=2), "key")["path"] == "images.public_key"
    assert problem(hpcdeploy_json(*push, "--key", site.public, code=2), "key")
    assert problem(hpcdeploy_json(*push, "--key", stranger, code=1), "signature")
    assert (
        ":refused"
        not in hpcdeploy("image", "list", f"oras://{site.address}/lab/small", "--no-https").stdout
    )


def test_the_workflows_pass_actionlint_and_their_commands_publish(site, tmp_path):
    github, gitlab = (templates.folder() / name for name in ("github-actions.yml", "gitlab-ci.yml"))
    run(containers.program_from_conda_forge("actionlint", tmp_path), github)
    inherited = {name: value for name, value in os.environ.items() if name not in LOGIN} | {
        "PATH": f"{BIN}:{os.defpath}"
    }
    secrets = dict(zip(("REGISTRY_USERNAME", "REGISTRY_PASSWORD"), LOGIN.values(), strict=True))

    def shell(script, variables):
        return run(
            "bash", "-eo", "pipefail", "-c", script, cwd=site.folder, env=inherited | variables
        ).stdout

    workflow, said = yaml.safe_load(github.read_text()), ""
    given = {
        f"${{{{ secrets.{k} }}}}": v
        for k, v in (secrets | {"SIGNING_KEY": site.key.read_text()}).items()
    }
    for step in workflow["jobs"]["images"]["steps"]:
        # That step installs hpcdeploy and changes the runner's kernel settings.
        if "run" in step and step.get("id") != "prepare":
            said += shell(
                step["run"], workflow["env"] | {k: given[v] for k, v in step.get("env", {}).items()}
            )
    assert f"{site.built['uri']}: pushed, signed" in said

    pipeline = yaml.safe_load(gitlab.read_text())
    variables = (
        pipeline["variables"]
        | secrets
        | {"SIGNING_KEY": str(site.key), "CI_DEFAULT_BRANCH": "main"}
    )
    assert "pushed, signed" in shell(
        "\n".join(pipeline["images"]["script"]), variables | {"CI_COMMIT_BRANCH": "main"}
    )
    assert shell(pipeline["images"]["script"][-1], variables | {"CI_COMMIT_BRANCH": "topic"}) == ""


@pytest.mark.slow
def test_plain_apptainer_builds_the_rendered_definition_into_the_same_packages(site, tmp_path):
    hpcdeploy("render", site.file, "-o", tmp_path / "out")
    plain = tmp_path / "plain.sif"
    built = run(
        "unshare",
        "-r",
        "apptainer",
        "build",
        plain,
        tmp_path / "out/containers/small.def",
        env=with_apptainer(),
    )
    assert "computes 3 {{ on }} cpu\n" in built.stdout
    # Only `image build` adds licences and the base's packages to the SBOM.
    contents = (
        "cd /opt; sha256sum image/*.sh image/*.py image/*.yml env/conda-meta/* "
        "env/lib/*/site-packages/*/RECORD"
    )
    assert apptainer("exec", plain, "sh", "-c", contents) == apptainer(
        "exec", site.image, "sh", "-c", contents
    )
    assert set(apptainer("inspect", site.image).splitlines()) <= set(
        apptainer("inspect", plain).splitlines()
    )
    assert apptainer("run-help", plain).split() == apptainer("run-help", site.image).split()
    assert_active(plain, tmp_path)


@pytest.mark.slow
def test_a_failed_smoke_test_keeps_the_old_image_and_a_damaged_image_is_built_again(site, tmp_path):
    clone = shutil.copytree(site.folder, tmp_path / "clone", symlinks=True)
    build, image = (
        ("image", "build", clone / "cluster.yaml", "-o", clone / "images"),
        clone / "images/small.sif",
    )
    (clone / "recipe/smoke.py").write_text("raise SystemExit('two and two is five')")
    (tmp_path / "work").mkdir()
    document = hpcdeploy_json(
        *build, code=1, env=os.environ | {"APPTAINER_TMPDIR": str(tmp_path / "work")}
    )
    assert "two and two is five" in problem(document, "image")["message"]
    assert (sha256(image), os.listdir(tmp_path / "work")) == (site.built["digest"], [])

    (clone / "recipe/smoke.py").write_text(SMOKE)
    os.truncate(image, 2**20)
    assert hpcdeploy_json(*build)["images"][0]["digest"] == sha256(image) == site.built["digest"]


@pytest.mark.slow
def test_a_sif_and_an_image_in_the_registry_serve_as_bases_and_an_old_glibc_does_not(
    site, tmp_path
):
    clone = shutil.copytree(
        site.folder, tmp_path / "clone", symlinks=True, ignore=shutil.ignore_patterns("images")
    )
    file, uri = clone / "cluster.yaml", f"oras://{site.address}/bases/debian:12"
    apptainer("build", clone / "base.sif", clone / "base")
    apptainer("push", "--no-https", clone / "base.sif", uri)
    for base in ("base.sif", f'"{uri}"'):
        file.write_text(site.file.read_text().replace("base: base", f"base: {base}"))
        hpcdeploy("image", "build", file, "-o", clone)
        assert apptainer("test", clone / "small.sif").endswith(" cpu\n")

    # Pitfall reports 3 and 6, with a base that tells of an older glibc than it has.
    file.write_text(site.file.read_text())
    (clone / "base/usr/bin/getconf").write_text("#!/bin/sh\necho glibc 2.12\n")
    assert (
        "__glibc"
        in problem(hpcdeploy_json("image", "build", file, "-o", clone, code=2), "base")["message"]
    )


@pytest.mark.slow
def test_apply_places_built_and_pulled_images_and_users_pull_by_name(site, pushed, tmp_path):
    clone = shutil.copytree(
        site.folder, tmp_path / "clone", symlinks=True, ignore=shutil.ignore_patterns("images")
    )
    file, own_cache = (
        clone / "cluster.yaml",
        os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")},
    )
    text = f'manage: images\n{site.file.read_text()}  pull: {{theirs: "{pushed["uri"]}"}}\n'
    file.write_text(text)
    assert "command:place image small" in changes(hpcdeploy_json("plan", file, env=own_cache))
    assert not (tmp_path / "cache/hpcdeploy/images").exists()
    hpcdeploy("apply", file, "--no-validate", env=own_cache)
    hpcdeploy("plan", file, "--exit-code", env=own_cache)

    def as_user(name, script, **options):
        return run(
            "dash",
            "-ec",
            f". {clone}/software/activate/image/{name}; {script}",
            cwd=tmp_path,
            **options,
        ).stdout

    assert (
        as_user("theirs", 'apptainer exec --userns "$HPCDEPLOY_IMAGE" printenv GREETING')
        == "from /opt/env\n"
    )
    listed = json.loads(as_user("small", f"{BIN}/hpcdeploy image list --json"))["images"]
    assert [(row["name"], row["uri"]) for row in listed] == [
        ("small", pushed["uri"]),
        ("theirs", pushed["uri"]),
    ]
    assert listed[0]["digest"] == site.built["digest"]
    assert "signature verified" in as_user("small", f"{BIN}/hpcdeploy image pull small")

    apptainer("push", "--no-https", site.image, f"oras://{site.address}/lab/small:bare")
    as_user("small", f"{BIN}/hpcdeploy image pull small:bare -o bare.sif", code=1)
    file.write_text(text.replace(pushed["uri"], f"oras://{site.address}/lab/small:bare"))
    assert problem(
        hpcdeploy_json("apply", file, "--no-validate", env=own_cache, code=1), "signature"
    )
    assert len(list(clone.glob("software/images/theirs/*.sif"))) == 1


@pytest.mark.slow
def test_the_rendered_tree_makes_and_places_the_images_with_apptainer_alone(site, pushed, tmp_path):
    clone = shutil.copytree(
        site.folder, tmp_path / "clone", symlinks=True, ignore=shutil.ignore_patterns("images")
    )
    file = clone / "cluster.yaml"
    file.write_text(
        f'manage: images\n{site.file.read_text()}  pull: {{theirs: "{pushed["uri"]}"}}\n'
    )
    hpcdeploy("render", file, "-o", tmp_path / "out")
    playbook = ("unshare", "-r", BIN / "ansible-playbook", "site.yml")
    run(*playbook, cwd=tmp_path / "out/ansible", env=with_apptainer() | {"LC_ALL": "C.UTF-8"})
    hpcdeploy("plan", file, "--exit-code")
    for placed in (
        next(clone.glob(f"software/images/{name}/*.sif")) for name in ("small", "theirs")
    ):
        assert apptainer("test", placed).endswith(" cpu\n")


@pytest.mark.slow
def test_a_docker_base_gives_root_and_an_ordinary_user_the_same_bytes(site, tmp_path):
    clone = shutil.copytree(
        site.folder, tmp_path / "clone", symlinks=True, ignore=shutil.ignore_patterns("images")
    )
    (clone / "base/etc/shadow").touch(0o000)
    (clone / "base/usr/bin/env").chmod(0o4755)
    digest, file = (
        containers.push_docker_image(clone / "base", site.address, "debian", "12"),
        clone / "cluster.yaml",
    )
    file.write_text(
        site.file.read_text().replace(
            "base: base", f'base: "docker://{site.address}/debian:12@{digest}"'
        )
    )
    hpcdeploy("image", "build", file, "-o", clone / "root")
    hpcdeploy("image", "build", file, "-o", clone / "user", prefix=UNPRIVILEGED)
    assert sha256(clone / "root/small.sif") == sha256(clone / "user/small.sif")
    script = "printenv FROM_BASE GREETING; stat -c %a /usr/bin/env"
    assert (
        apptainer("exec", clone / "user/small.sif", "sh", "-c", script)
        == "yes\nfrom /opt/env\n755\n"
    )

    # The same server under another name is a stranger, who gets no login.
    file.write_text(file.read_text().replace("docker://127.0.0.1", "docker://localhost"))
    document = hpcdeploy_json("image", "build", file, "-o", clone / "root", "--no-https", code=1)
    assert "UNAUTHORIZED" in problem(document, "image")["message"].upper()
