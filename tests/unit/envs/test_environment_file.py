import textwrap

import pytest

from hpcdeploy.base.problems import BadInput
from hpcdeploy.envs.readers import environment_file
from hpcdeploy.envs.request import request
from hpcdeploy.spec import loader
from tests.support import SAMPLES

COMMIT = "0123456789abcdef0123456789abcdef01234567"
CONDA = SAMPLES / "sites" / "conda"


@pytest.fixture
def read(tmp_path):
    def read(text, *arguments, **files):
        for name, content in {
            "environment.yml": text,
            **{f"{k}.txt": v for k, v in files.items()},
        }.items():
            (tmp_path / name).write_text(textwrap.dedent(content).lstrip("\n"))
        return environment_file.read(tmp_path / "environment.yml", *arguments)

    return read


def with_pip(*lines):
    """The first of the lines is line 5."""
    return "channels: [c]\ndependencies:\n  - pip\n  - pip:\n" + "".join(
        f"    - {line}\n" for line in lines
    )


def test_an_export_keeps_its_builds_and_prefixes(read):
    file = read("""
        name: null
        channels: [conda-forge]
        dependencies:
          - python=3.10=h12_0
          - other/linux-64::Tool >=1.10
        variables: {LEVEL: 010, ON: no}
        prefix: /home/someone/envs/x
    """)
    assert [(p.spec, p.name, p.channel, p.place.line) for p in file.conda] == [
        ("python=3.10=h12_0", "python", None, 4),
        ("other/linux-64::Tool >=1.10", "tool", "other", 5),
    ]
    assert file.channels == ("conda-forge", "other")
    assert file.variables == {"LEVEL": "010", "ON": "no"}
    assert file.problems == []


def test_every_pip_section_counts_and_files_are_followed(read, tmp_path):
    file = read(
        """
        channels: [c]
        dependencies:
          - pip:
            - --extra-index-url https://wheels.example.org/simple
            - One_Thing[x]==1.0 ; python_version < "3.13"
            - -r file:more.txt
          - numpy
          - pip: [two, two]
        """,
        more=(
            "\ufeffthree==3 \\\r\n  --hash=sha256:ab  # why\r\n\r\n-f wheels\r\n-cpins.txt\r\n--pre"
        ),
        pins="four<5",
    )
    assert [(r.name, r.place.line) for r in file.pip.requirements] == [
        ("one-thing", 5),
        ("three", 1),
        ("two", 8),
    ]
    assert file.pip.requirements[1][:4] == ("three==3", "three", None, ("sha256:ab",))
    assert [r.text for r in file.pip.constraints] == ["four<5"]
    assert [option[:2] for option in file.pip.options] == [
        ("--extra-index-url", "https://wheels.example.org/simple"),
        ("--find-links", str(tmp_path / "wheels")),
        ("--pre", None),
    ]
    assert [package.spec for package in file.conda] == ["numpy", "pip"]
    assert file.problems == []


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        ("-e .", "no-file", "no pyproject.toml"),
        ("./src[extra]", "no-file", "There is no ./src"),
        ("tool @ file:///src/tool", "no-file", "There is no /src/tool"),
        ("hg+https://example.org/a/b", "unlockable", "not a git+ address"),
        ("-r https://example.org/requirements.txt", "unlockable", "Keep a copy"),
        ("tool --config-settings=a=b", "unlockable", "--config-settings"),
        ("-i https://${TOKEN}@example.org/simple", "unlockable", "environment variable"),
        ("-i https://me:hunter2@example.org/simple", "secret", "~/.netrc"),
        (f"git+https://hunter2@example.org/a/b@{COMMIT}", "secret", "~/.netrc"),
        ("-r absent.txt", "no-file", "absent.txt"),
        ("numpy=2.1", "invalid", "two = signs"),
        ("--no-deps", "invalid", "--no-deps"),
        ("a: b", "invalid", "quotes"),
    ],
)
def test_what_cannot_be_locked_is_named_with_its_line(read, line, code, words):
    file = read(with_pip("fine", line))
    (found,) = file.problems
    assert (found.severity, found.code, found.line) == ("error", code, 6)
    assert words in str(found)
    assert "hunter2" not in str(found)
    assert [requirement.text for requirement in file.pip.requirements] == ["fine"]


def test_a_pinned_repository_is_read(read):
    url = f"git+https://example.org/a/b.git@{COMMIT}"
    file = read(with_pip(url, f"-e {url}#egg=b&subdirectory=src"))
    assert [r[:2] for r in file.pip.requirements] == [
        (url, None),
        (f"b @ {url}#subdirectory=src", "b"),
    ]
    assert file.problems == []


def test_files_that_include_each_other_are_refused_where_the_circle_closes(read):
    (found,) = read(with_pip("-r a.txt"), a="x\n-r b.txt", b="\ny\nz\n-r a.txt").problems
    assert (found.code, found.file[-5:], found.line) == ("limit", "b.txt", 3)


@pytest.mark.parametrize(
    ("channels", "configured", "expected", "warned"),
    [
        ("[a, b]", (), ("a", "b"), False),
        ("a", (("site",), True), ("a", "site"), False),
        ("[a, nodefaults]", (("site",), True), ("a",), False),
        ("", (("site",), True), ("site",), False),
        ("", (), ("conda-forge",), True),
        ("[defaults, a]", (), ("main", "r", "a"), True),
    ],
)
def test_channels_are_never_swapped_silently(read, channels, configured, expected, warned):
    file = read(f"channels: {channels}\ndependencies: [numpy]", *configured)
    assert file.channels == expected
    assert [(p.severity, p.code, p.line) for p in file.problems] == [
        ("warning", "channel", 1)
    ] * warned


@pytest.mark.parametrize(
    ("dependencies", "version", "from_pip"),
    [
        ("cudatoolkit=11.3.1=h2_2", "11.3", False),
        ("cudatoolkit=11.3, 'pytorch::pytorch-cuda=11.7.0'", "11.7", False),
        ("cuda-version=12", "12", False),
        ("cuda, pytorch=2.7=cuda126_mkl_0", "12.6", False),
        ("'nvidia/label/cuda-11.8.0::cuda-toolkit'", "11.8", False),
        ("pytorch, cpuonly", "none", False),
        ("pip: [cuml-cu11, torch==1.13.1+cu117]", "11.7", True),
        ("pip: ['jax[cuda12]']", "12", True),
        ("pip: [torch==2.5.1+cpu]", "none", True),
        ("cuda, cuda-version>=12, pytorch-mutex=1.0=cuda, pip: [docu12, cutlass]", None, None),
    ],
)
def test_the_cuda_version_is_read_from_what_pins_it(read, dependencies, version, from_pip):
    cuda = read(f"channels: [c]\ndependencies: [{dependencies}]").cuda
    assert (cuda and cuda.version, cuda and cuda.from_pip) == (version, from_pip)


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("numpy\nscipy", 1, "not an environment.yml"),
        ("dependencies:\n  - numpy scipy pandas tqdm", 2, "not a conda package"),
        ("dependencies:\n  - python=3.12\n  - git+https://example.org/a", 3, "below `- pip:`"),
        ("dependencies:\n  - numpy: 2.1", 2, "neither a package"),
        ("dependencies: [a]\npip: [b]", 2, "Move it into"),
        ("dependencies: [a]\ndependencies: [b]", 2, "lines 1 and 2"),
        ("dependencies:\n\t- a", 2, "tab"),
        ("dependencies: [a]\nchannels: ['https://example.org/t/hunter2/c']", 2, "token"),
    ],
)
def test_a_mistake_is_named_with_its_line(read, text, line, words):
    (found,) = [problem for problem in read(text).problems if problem.severity == "error"]
    assert (found.line, words in str(found), "hunter2" in str(found)) == (line, True, False)


def test_lint_reports_the_file_along_with_the_cluster(read, write):
    read("channels: [c]\ndependencies:\n  - pytorch-cuda=11.7\n  - pip: [-e .]")
    nodes = "manage: []\nnodes: {g: {hosts: g1, gpus: {model: h100-sxm}}}\n"
    with pytest.raises(BadInput) as refused:
        loader.load(write(nodes + "environments: {e: {file: environment.yml}}\ntypo: 1"))
    assert [(p.file.rpartition("/")[2], p.line, p.code) for p in refused.value.problems] == [
        ("cluster.yaml", 6, "unknown-key"),
        ("environment.yml", 3, "cuda"),
        ("environment.yml", 4, "no-file"),
    ]


def test_a_pin_in_the_cluster_file_must_agree(read, errors, load):
    read("channels: [c]\ndependencies: [cudatoolkit=11.8]")
    assert (
        load("environments: {e: {file: environment.yml, cuda: 11}}").spec.environments["e"].cuda
        == "11"
    )
    (found,) = errors("environments: {e: {file: environment.yml, cuda: 12.4}}")
    assert (found.path, "environment.yml:2 asks for CUDA 11.8" in found.message) == (
        "environments.e.cuda",
        True,
    )


@pytest.mark.parametrize(
    ("entry", "kept"),
    [
        ("a  # [win]", False),
        ("a #[osx]", False),
        ("a  # only there [win]", False),
        ("a  # [aarch64]", False),
        ("a  # [not linux]", False),
        ("a  # [win and py<38]", False),
        ("a  # [linux64]", True),
        ("a  # [not win]", True),
        ("a  # [osx or (linux and x86_64)]", True),
        ("a  # [optional], see [1]", True),
        ("a  # as in tool[win]", True),
        ("sel(linux): a", True),
        ("sel(unix): [a]", True),
        ("sel(win): a", False),
        ("sel(osx): {pip: [a]}", False),
        ("pip:  # [win]\n    - a", False),
        ("pip:\n    - a  # [win]", False),
        ("pip:\n    - a  # [linux]", True),
    ],
)
def test_a_selector_keeps_a_line_to_its_platforms(read, entry, kept):
    file = read(f"channels: [c]\ndependencies:\n  - python\n  - {entry}\n")
    names = [package.name for package in (*file.conda, *file.pip.requirements)]
    assert ("a" in names, "python" in names, file.problems) == (kept, True, [])


def test_a_selector_that_is_not_of_platforms_is_named(read):
    file = read("channels: [c]\ndependencies:\n  - a  # [py<38]\n  - sel(linx): b")
    assert [package.name for package in file.conda] == ["a"]
    assert [(p.severity, p.code, p.line) for p in file.problems] == [
        ("warning", "selector", 3),
        ("error", "selector", 4),
    ]


def test_each_processor_of_a_cluster_gets_its_own_lines(read, write):
    read("""
        channels: [c]
        dependencies:
          - mkl  # [x86_64]
          - openblas  # [aarch64]
          - pip:
            - tool==1  # [aarch64]
    """)
    nodes = "manage: []\nnodes: {x: {hosts: x1}, a: {hosts: a1, arch: aarch64}}\n"
    cluster, _ = loader.load(write(nodes + "environments: {e: {file: environment.yml}}"))
    wanted = request(cluster, "e")
    assert {target.arch: set(target.specs) - {"python", "pip"} for target in wanted.targets} == {
        "x86_64": {"mkl"},
        "aarch64": {"openblas"},
    }
    assert [line.text for line in wanted.pip.requirements] == [
        'tool==1; sys_platform == "linux" and platform_machine == "aarch64"'
    ]


@pytest.mark.parametrize(
    ("conda", "pip", "severity"),
    [
        ("tomli=2.0.1", "tomli==2.2.1", "error"),
        ("tomli<2", "Tomli>=2.1", "error"),
        ("pytorch=2.1", "torch==2.4.0", "error"),
        ("typing_extensions=4.1=pyh0_0", "typing-extensions~=4.5", "error"),
        ("tomli=2.0", "tomli==2.0.1", "warning"),
        ("tomli>1,<3", "tomli>2", "warning"),
        ("tomli=2.0.1", "tomli==1; python_version < '3'", "warning"),
        ("tomli=2.0.1", "tomli", None),
        ("graphviz=2.50", "graphviz==0.20", None),
        ("tool=4.3=h12_0", "tool==1.4", None),
        ("tomli=2.0.1  # [win]", "tomli==2.2.1", None),
    ],
)
def test_a_package_pinned_under_conda_and_pip_is_named_with_both_lines(read, conda, pip, severity):
    file = read(f"channels: [c]\ndependencies:\n  - {conda}\n  - pip:\n    - {pip}")
    found = [(p.severity, p.line, "on line 3" in p.message) for p in file.problems]
    assert found == ([(severity, 5, True)] if severity else [])


@pytest.mark.skipif(not CONDA.is_dir(), reason="no samples")
@pytest.mark.parametrize(
    ("name", "conda", "pip", "cuda", "absent"),
    [
        ("basenji", 393, 37, None, []),
        ("climax", 143, 40, "11.3", []),
        ("diffdock", 6, 19, "11.7", []),
        ("dinov2", 10, 2, "11.7", []),
        ("kaust-horovod", 15, 5, "10.1", []),
        ("latent-diffusion", 6, 14, "11.0", [27]),
        ("nerf", 10, 0, "10.0", []),
        ("openfold", 28, 4, "12.4", []),
    ],
)
def test_real_files(name, conda, pip, cuda, absent):
    file = environment_file.read(CONDA / f"{name}.yml")
    assert (len(file.conda), len(file.pip.requirements), file.cuda and file.cuda.version) == (
        conda,
        pip,
        cuda,
    )
    errors = [
        (problem.code, problem.line) for problem in file.problems if problem.severity == "error"
    ]
    assert errors == [("no-file", line) for line in absent]
