"""pip's packages in the lock. The index is on loopback, and asks for a login."""

import base64
import hashlib
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from hpcdeploy.base.problems import BadInput
from hpcdeploy.envs import cache, locks
from tests.channel import like_conda_forge, package, write_channel, write_wheel

GPUS = "gpus: {model: h100-sxm}"


class Index(SimpleHTTPRequestHandler):
    def send_head(self):
        if self.headers["Authorization"] == f"Basic {base64.b64encode(b'ada:swordfish').decode()}":
            return super().send_head()
        return self.send_error(401)

    def log_message(self, *_):
        pass


@pytest.fixture
def index(tmp_path, monkeypatch):
    """Publishes a wheel."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Index, directory=tmp_path / "index"))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("UV_DEFAULT_INDEX", f"http://ada:swordfish@127.0.0.1:{server.server_port}")
    monkeypatch.setenv("UV_NO_CACHE", "1")

    def publish(name, *args, **kwargs):
        return write_wheel(tmp_path / "index" / name, name, *args, **kwargs)

    publish.url = f"http://127.0.0.1:{server.server_port}"
    publish("torch", "2.20", ["nvidia-cublas-cu12"])
    publish("nvidia-cublas-cu12", "12.9")
    yield publish
    server.shutdown()
    server.server_close()


@pytest.fixture
def describe(load, channel, index):
    more = [
        package("python", "3.12.1"),
        package("pip", "26"),
        package("fsspec", "1.0", depends=["python"]),
    ]
    write_channel(
        channel, [*like_conda_forge(), *more, package("numpy", "2.0", depends=["python"])]
    )
    return lambda environment, hardware="", extra="os: debian-12": load(
        f"software: {{channels: ./channel}}\nnodes: {{g: {{hosts: g1, {hardware}}}}}\n"
        f"environments: {{e: {{{environment}}}}}\n{extra}\n"
    )


@pytest.fixture
def wheels(describe):
    def wheels(*args, update=False):
        cluster = describe(*args)
        lock = locks.refresh(cluster, locks.inspect(cluster, "e"), print, update).lock
        assert locks.inspect(cluster, "e").status == "current"
        return {entry.file_name: entry for entry in lock.wheels("linux-64")}

    return wheels


def test_a_wheel_that_needs_torch_gets_condas_and_is_locked_with_its_hash_and_no_login(
    wheels, index, tmp_path
):
    file = index("metrics", "1", ["torch>=2", "numpy", "helper"])
    index("helper", "1")
    found = wheels("packages: [pytorch, numpy], pip: metrics", GPUS)
    assert list(found) == ["helper-1-py3-none-any.whl", file.name]
    assert found[file.name].hash.sha256 == hashlib.sha256(file.read_bytes()).hexdigest()
    assert found[file.name].url == f"{index.url}/metrics/{file.name}"
    assert "swordfish" not in (tmp_path / "locks/test/e.conda-lock.yml").read_text()


def test_a_requirement_on_a_conda_package_is_held_to_its_version(wheels, index):
    index("metrics", "1", ["numpy"])
    index("metrics", "2", ["numpy<2"])
    assert list(wheels("packages: numpy, pip: metrics")) == ["metrics-1-py3-none-any.whl"]
    with pytest.raises(
        BadInput, match=r"(?s)cluster.yaml:5: .*numpy<2.*under `packages`"
    ) as raised:
        wheels("packages: numpy, pip: metrics==2")
    assert "file:" not in str(raised.value)


def test_an_extra_of_a_conda_package_is_fetched(wheels, index):
    index("fsspec", "1.0", ["client; extra == 'http'"])
    index("client", "1")
    assert list(wheels("packages: fsspec, pip: 'fsspec[http]'")) == ["client-1-py3-none-any.whl"]


@pytest.mark.parametrize(
    ("environment", "hardware", "extra", "said"),
    [
        ("packages: pytorch, pip: torch", GPUS, "", "pip's torch would replace conda's"),
        ("packages: pytorch, pip: nvidia-cublas-cu12", GPUS, "", "beside conda's"),
        ("pip: torch", "", "", "the environment is for the CPU"),
        ("pip: torch", "gpus: {model: t4}", "nvidia: {driver: 470}", "CUDA 12 needs driver 525"),
        ("packages: fsspec, pip: fsspec==0.1", "", "", "environments.e.packages.0"),
        ("pip: absent", "", "", "absent"),
        (f"pip: 'nvidia-cublas-cu12 --hash=sha256:{'0' * 64}'", GPUS, "", "none of the hashes"),
        (
            "pip: 'x @ https://ada:swordfish@127.0.0.1:1/x-1-py3-none-any.whl'",
            "",
            "",
            "holds a password",
        ),
    ],
)
def test_what_pip_must_not_bring_is_refused(wheels, environment, hardware, extra, said):
    with pytest.raises(BadInput, match=said) as raised:
        wheels(environment, hardware, extra)
    assert "swordfish" not in str(raised.value)


def test_the_wheel_suits_the_hosts_glibc(wheels, index, describe):
    for level in (17, 35, 39):
        index("native", "1", tag=f"cp312-cp312-manylinux_2_{level}_x86_64")
    assert list(wheels("pip: native")) == ["native-1-cp312-cp312-manylinux_2_35_x86_64.whl"]
    assert "cannot run" in locks.inspect(describe("pip: native", "", "os: rocky-9"), "e").reason
    assert list(wheels("pip: native", "", "os: rocky-9")) == [
        "native-1-cp312-cp312-manylinux_2_17_x86_64.whl"
    ]


def test_wheels_move_only_when_they_must_and_go_when_nothing_asks(wheels, index, describe):
    for name in ("first", "second"):
        index(name, "1")
    wheels("pip: first")
    index("first", "2")
    assert (
        locks.inspect(describe("pip: [first<3, \"other; sys_platform == 'linux'\"]"), "e").status
        == "stale"
    )
    assert locks.inspect(describe("pip: first<3"), "e").status == "current"
    assert [entry.version for entry in wheels("pip: [first, second]").values()] == ["1", "1"]
    assert [entry.version for entry in wheels("pip: [first, second]", update=True).values()] == [
        "2",
        "1",
    ]
    assert list(wheels("pip: second")) == ["second-1-py3-none-any.whl"]
    assert wheels("packages: [python, pip]") == {}


def test_a_folder_of_wheels_is_a_source(wheels, tmp_path):
    file = write_wheel(tmp_path / "own wheels", "own", "1+site")
    (entry,) = wheels("""pip: ['--no-index', '--find-links "own wheels"', own]""").values()
    cache.fetch([entry.download], print)
    assert (entry.file_name, cache.path_of(entry.download).read_bytes()) == (
        file.name,
        file.read_bytes(),
    )


def test_the_machines_mirror_and_login_serve_wheels_and_stay_out_of_the_lock(
    wheels, index, tmp_path, monkeypatch
):
    index("own", "1")
    # Nothing listens on port 1, so only the mirror can have answered.
    origin, config = "http://127.0.0.1:1/simple", tmp_path / "config/hpcdeploy/config.toml"
    config.parent.mkdir(parents=True)
    config.write_text(f'[mirrors]\n"{origin}" = ["{index.url}/"]\n')
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login ada password swordfish\n")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.delenv("UV_DEFAULT_INDEX")
    (entry,) = wheels(f"pip: ['--index-url {origin}', own]").values()
    assert entry.url == f"{origin}/own/own-1-py3-none-any.whl"
    cache.fetch([entry.download], print)
    assert cache.path_of(entry.download).exists()


def test_the_machines_proxy_carries_conda_and_pip_alike(load, channel, tmp_path, monkeypatch):
    class Proxy(SimpleHTTPRequestHandler):
        def translate_path(self, path):
            return super().translate_path(path.removeprefix("http://127.0.0.1:1"))

    write_channel(channel, [*like_conda_forge(), package("python", "3.12.1"), package("pip", "26")])
    write_wheel(tmp_path / "simple/own", "own", "1")
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Proxy, directory=tmp_path))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    (config := tmp_path / "config/hpcdeploy/config.toml").parent.mkdir(parents=True)
    config.write_text(f'[proxy-config]\nhttp = "http://127.0.0.1:{server.server_port}"\n')
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    # Nothing listens on port 1, so only the proxy can have answered.
    cluster = load("""
        software: {channels: "http://127.0.0.1:1/channel"}
        environments: {e: {cuda: none, pip: ["--index-url http://127.0.0.1:1/simple", own]}}
    """)
    try:
        lock = locks.for_use(cluster, ["e"], print)["e"]
        cache.fetch([entry.download for entry in lock.package], print)
    finally:
        server.shutdown()
        server.server_close()
    assert [entry.name for entry in lock.wheels("linux-64")] == ["own"]
    assert str(server.server_port) not in "".join(entry.url for entry in lock.package)
