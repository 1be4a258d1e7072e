"""Small conda channels on disk.

Their records stand in for conda-forge's; the packages with files really install.
"""

import contextlib
import hashlib
import io
import json
import tarfile
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer


def package(name, version, build="0", depends=(), files=None):
    return {
        "name": name,
        "version": version,
        "build": build,
        "build_number": 0,
        "depends": list(depends),
    }, files or {}


def write_channel(folder, packages, platforms=("linux-aarch64", "linux-64")):
    records = {}
    for platform in ("noarch", *platforms):
        (folder / platform).mkdir(parents=True, exist_ok=True)
        for record, files in packages if platform != "noarch" else ():
            name = "{name}-{version}-{build}.tar.bz2".format(**record)
            content = _archive({**record, "subdir": platform}, files)
            (folder / platform / name).write_bytes(content)
            sums = {kind: hashlib.new(kind, content).hexdigest() for kind in ("md5", "sha256")}
            records[name] = {**record, **sums, "subdir": platform, "size": len(content)}
        index = {"info": {"subdir": platform}, "packages": records, "packages.conda": {}}
        (folder / platform / "repodata.json").write_text(json.dumps(index))
    return folder


@contextlib.contextmanager
def served(folder):
    """On loopback. Gives the URL."""
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def _archive(record, files):
    info = {
        "info/index.json": json.dumps(record),
        "info/files": "".join(f"{name}\n" for name in files),
    }
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:bz2") as archive:
        for name, text in {**info, **files}.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(text.encode()), 0o755
            archive.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()


def write_wheel(folder, name, version, requires=(), tag="py3-none-any", source=""):
    stem = f"{name.replace('-', '_')}-{version}"
    metadata = [
        f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}",
        *(f"Requires-Dist: {r}" for r in requires),
    ]
    metadata += [
        f"Provides-Extra: {r.split('==')[-1].strip()[1:-1]}" for r in requires if "extra ==" in r
    ]
    files = {
        f"{name.replace('-', '_')}.py": source,
        f"{stem}.dist-info/METADATA": "\n".join(metadata) + "\n",
        f"{stem}.dist-info/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
    }
    files[f"{stem}.dist-info/RECORD"] = "".join(
        f"{path},,\n" for path in (*files, f"{stem}.dist-info/RECORD")
    )
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path := folder / f"{stem}-{tag}.whl", "w") as wheel:
        for member, text in files.items():
            wheel.writestr(zipfile.ZipInfo(member), text)
    return path


def like_conda_forge():
    """The shape that matters: the newest PyTorch is a CPU build, and CUDA builds need a driver."""
    cuda = {"11.8": "2.4", "12.4": "2.5", "12.9": "2.10", "13.0": "2.9"}
    return [
        *(
            package(name, "1.0")
            for name in ("numpy", "openmpi", "mpi4py", "nccl", "keras", "transformers", "python")
        ),
        package("micromamba", "2.9.0"),
        package("apptainer", "1.4.5"),
        package("squashfs-tools", "4.7.5"),
        package("needs-new-glibc", "1.0", depends=["__glibc >=2.35"]),
        package("pytorch", "2.14", "cpu_mkl_0", ["python"]),
        package("tensorflow", "2.18", "cpu_0", ["python"]),
        package("tensorflow", "2.14", "cuda118_0", ["python", "__cuda", "cuda-version >=11.8,<12"]),
        *(package("cuda-version", version) for version in cuda),
        *(
            package(
                "pytorch",
                torch,
                f"cuda{v.replace('.', '')}_0",
                ["python", "__cuda", f"cuda-version {v}.*"],
            )
            for v, torch in cuda.items()
        ),
    ]
