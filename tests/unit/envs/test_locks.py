import pytest
import yaml
from conda_lock.lockfile import parse_conda_lock_file

from hpcdeploy.base.problems import BadInput, Failure
from hpcdeploy.envs import cache, locks
from hpcdeploy.envs.kit import install_order
from hpcdeploy.state.resources import Download
from tests.channel import like_conda_forge, package, served, write_channel
from tests.support import hpcdeploy, hpcdeploy_json, problem


def text(hardware="", environment="recipe: pytorch", extra="os: debian-12"):
    return (
        f"software: {{channels: ./channel}}\nnodes: {{g: {{hosts: g1, {hardware}}}}}\n"
        f"environments: {{e: {{{environment}}}}}\n{extra}\n"
    )


@pytest.fixture
def solved(load, channel):
    return lambda *args, **kwargs: locks.for_use(load(text(*args, **kwargs)), ["e"], print)["e"]


@pytest.mark.parametrize(
    ("hardware", "environment", "extra", "build"),
    [
        ("", "", "", "cpu_mkl_0"),
        ("gpus: {model: h100-sxm}", "", "", "cuda130_0"),
        ("gpus: {model: h100-sxm}", "", "nvidia: {driver: 550}", "cuda129_0"),
        ("gpus: {model: v100-sxm-32gb}", "", "nvidia: {driver: 580}", "cuda129_0"),
        ("gpus: {model: t4}", "", "nvidia: {driver: 470}", "cuda118_0"),
        ("gpus: {model: h100-sxm}", "cuda: 12.4", "", "cuda124_0"),
        ("gpus: {model: h100-sxm}", "cuda: none", "", "cpu_mkl_0"),
    ],
)
def test_the_build_follows_the_declared_hardware(solved, hardware, environment, extra, build):
    lock = solved(hardware, f"recipe: pytorch, {environment}", extra)
    assert {entry.name: entry.build for entry in lock.package}["pytorch"] == build


def test_an_older_cuda_is_taken_when_the_solver_has_no_newer(solved):
    lock = solved("gpus: {model: h100-sxm}", "recipe: tensorflow")
    assert {entry.name: entry.version for entry in lock.package}["cuda-version"] == "11.8"


def test_glibc_is_the_hosts_and_not_this_machines(solved):
    with pytest.raises(BadInput, match="__glibc"):
        solved(environment="packages: needs-new-glibc", extra="os: rocky-9")
    assert (
        solved(environment="packages: needs-new-glibc").packages("linux-64")[0].name
        == "needs-new-glibc"
    )


def test_each_architecture_is_locked(solved):
    assert solved("arch: aarch64").metadata.platforms == ["linux-aarch64"]


def test_conda_lock_reads_the_lock_and_leaves_the_installer_out(solved, tmp_path):
    solved()
    parsed = parse_conda_lock_file(tmp_path / "locks/test/e.conda-lock.yml")
    main = {entry.name for entry in parsed.package if "main" in entry.categories}
    assert main == {"pytorch", "python", "numpy", "openmpi", "mpi4py"}


@pytest.mark.parametrize(
    ("after", "reason"),
    [
        (text(environment="packages: [numpy, needs-new-glibc, keras]"), "does not satisfy 'keras'"),
        (
            text(environment="packages: ['numpy>=2', needs-new-glibc]"),
            "does not satisfy 'numpy>=2'",
        ),
        (text(environment="packages: needs-new-glibc"), "nothing asks for numpy"),
        (text("gpus: {model: t4}", "packages: [numpy, needs-new-glibc]"), "it is for the CPU"),
        (
            text("", "packages: [numpy, needs-new-glibc]", "os: rocky-9"),
            "do not provide __glibc >=2.35",
        ),
        (text("arch: aarch64", "packages: [numpy, needs-new-glibc]"), "architectures"),
        (text("cpus: 8", "packages: [needs-new-glibc, 'numpy<2']", "os: debian-13"), None),
    ],
)
def test_a_lock_is_stale_exactly_when_it_no_longer_satisfies_the_file(solved, load, after, reason):
    solved(environment="packages: [numpy, needs-new-glibc]")
    found = locks.inspect(load(after), "e")
    assert reason in found.reason if reason else found.status == "current"


def test_lock_moves_only_what_it_must_until_asked_to_update(write, channel, tmp_path):
    file, lock = write(text()), tmp_path / "locks/test/e.conda-lock.yml"
    assert problem(hpcdeploy_json("lock", file, "--check", code=1), "missing-lock")
    hpcdeploy("lock", file)
    first = lock.read_bytes()
    write_channel(channel, [*like_conda_forge(), package("numpy", "2.0")])
    hpcdeploy("lock", file)
    assert lock.read_bytes() == first

    write(text(environment="recipe: pytorch, packages: keras"))
    assert (
        problem(hpcdeploy_json("render", file, "-o", tmp_path / "out", code=2), "stale-lock")[
            "line"
        ]
        == 5
    )
    assert hpcdeploy("lock", file).stdout == "e: written\n  keras: absent -> 1.0 0\n"
    assert hpcdeploy("lock", file, "--update").stdout == "e: written\n  numpy: 1.0 0 -> 2.0 0\n"
    hpcdeploy("lock", file, "--check")


def test_a_package_that_is_not_one_is_refused_at_its_line(solved):
    with pytest.raises(BadInput, match=r"cluster.yaml:5: environments.e.packages.1"):
        solved(environment="packages: [numpy, 'numpy >>= 1']")


def test_a_lock_of_a_newer_format_is_refused(solved, tmp_path):
    solved()
    path = tmp_path / "locks/test/e.conda-lock.yml"
    path.write_text(yaml.safe_dump({**yaml.safe_load(path.read_text()), "version": 2}))
    with pytest.raises(BadInput, match="Upgrade hpcdeploy"):
        solved()


def test_python_is_linked_before_what_it_shares_a_cycle_with(solved, channel):
    cycle = [
        package("pip", "1", depends=["python"]),
        package("python", "9", depends=["pip", "numpy"]),
    ]
    write_channel(channel, [*like_conda_forge(), *cycle])
    order = install_order(solved(environment="packages: pip").packages("linux-64"))
    assert [entry.name for entry in order] == ["numpy", "python", "pip"]


def test_a_download_is_verified_and_a_damaged_copy_is_fetched_again(solved):
    download = solved().package[0].download
    with pytest.raises(Failure, match="sha256"):
        cache.fetch([Download(download.name, download.url, "0" * 64)], print)
    assert list((cache.folder() / "packages").iterdir()) == []

    fetched = []
    cache.fetch([download, download], lambda *counts: fetched.append(counts))
    cache.fetch([download], lambda *counts: fetched.append(counts))
    assert fetched == [(1, 1)]
    (cache.folder() / "packages" / download.cache_name).write_bytes(b"cut short")
    cache.fetch([download], lambda *counts: fetched.append(counts))
    assert len(fetched) == 2


def test_the_machines_mirror_is_used_and_stays_out_of_the_lock(
    load, channel, tmp_path, monkeypatch
):
    # Nothing listens on port 1, so only the mirror can have answered.
    origin, config = "http://127.0.0.1:1/main", tmp_path / "config/hpcdeploy/config.toml"
    config.parent.mkdir(parents=True)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    with served(channel) as mirror:
        config.write_text(f'[mirrors]\n"{origin}" = ["{mirror}/"]\n')
        lock = locks.for_use(load(text().replace("./channel", f'"{origin}"')), ["e"], print)["e"]
        cache.fetch([entry.download for entry in lock.package], print)
    assert all(entry.url.startswith(origin) for entry in lock.package)
    assert len(list((cache.folder() / "packages").iterdir())) == len(lock.package)
