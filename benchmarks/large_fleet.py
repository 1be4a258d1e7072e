"""Measures `plan` of simulated nodes with 2,000 users, and the size of a long history.

The hosts have all that the file asks for. Their programs are built and their replies are read as
real ones are, but no ssh runs. Exits 1 if a target is missed.
"""

import dataclasses
import hashlib
import json
import resource
import sys
import tempfile
import time
from pathlib import Path

import hpcdeploy
from hpcdeploy.agent.probe import chunks, system
from hpcdeploy.agent.probe.command import Output
from hpcdeploy.agent.probe.history import ReadStateGists
from hpcdeploy.agent.probe.question import MARKER, Bundle
from hpcdeploy.components import desired_state
from hpcdeploy.deploy import compare, identity, migrations
from hpcdeploy.deploy.snapshot import Snapshot
from hpcdeploy.remote import transport
from hpcdeploy.spec import loader
from hpcdeploy.state import ownership
from hpcdeploy.state import resources as r

FILE = """\
version: 1
name: bench
os: debian-13
networks:
  cluster: {{subnet: 198.18.0.0/16, mtu: 9000}}
nodes:
  head: {{hosts: head1, roles: [controller, login], addresses: {{cluster: 198.18.0.1}}}}
  cpu: {{hosts: "n[1-{nodes}]", addresses: {{cluster: 198.18.1.0 + n}}, cpus: 64, memory: 256GiB}}
storage: {{home: {{kind: external, path: /home}}}}
scheduler: {{partitions: {{cpu: {{nodes: cpu, default: true, max_time: {minutes}m}}}}}}
users:
{users}"""
RUNS = 1_000
SAMPLED_RUNS = 20


def write(folder: Path, nodes: int, users: int, minutes: int = 60) -> Path:
    listed = "".join(f"  user{number}: {{uid: {2001 + number}}}\n" for number in range(users))
    (folder / "cluster.yaml").write_text(FILE.format(nodes=nodes, users=listed, minutes=minutes))
    return folder / "cluster.yaml"


def in_place(wanted: r.Resource) -> object:
    match wanted:
        case r.User():
            account = system.UnixAccount(
                wanted.uid, wanted.gid, wanted.home or "", wanted.shell or "", [], ""
            )
            return system.AccountState(account, wanted.gid, wanted.name, wanted.name)
        case r.File(content=None):
            return system.FileState()
        case r.File() | r.Folder() | r.Secret():
            digest = hashlib.sha256(getattr(wanted, "content", b"")).hexdigest()
            owners = (wanted.owner or "root", wanted.group or wanted.owner or "root")
            return system.FileState(
                True, isinstance(wanted, r.Folder), wanted.mode, *owners, digest
            )
        case r.Block():
            return system.FileState(True, text=f"{wanted.BEGIN}\n{wanted.text}\n{wanted.END}\n")
        case r.Package():
            return True
    return Output(0, "", "")


class Simulated(transport.Transport):
    def __init__(self, file: Path) -> None:
        cluster = loader.load(file)[0]
        parts = desired_state(cluster, {}, cluster.select(["head1", "n1"]))
        self._wanted = {
            (part.host, compare.question(one)): in_place(one)
            for part in parts
            for one in part.resources
        }
        self._values = {}
        self._values[system.Describe()] = system.Machine(
            "debian", "13", "x86_64", 64, 2**40, "root", "root", True
        )
        self._values[migrations.question(cluster)] = Output(0, "", "")
        self._listing, ids = identity.questions(cluster)
        self._values[ids] = {"id": "0" * 32}
        self._records = {}
        for part in parts:
            listed = [id for one in part.resources for id in ownership.ids(one)]
            record = {"format": 1, "component": part.component, "resources": listed}
            path = f"/var/lib/hpcdeploy/bench/owned/{part.component}-0.json"
            self._records.setdefault(part.host, {})[path] = json.dumps(record)
        self._texts = {}

    def _reply(self, like: str, question: object) -> dict:
        if isinstance(question, Bundle):
            return {"value": [self._reply(like, one) for one in question.questions]}
        if (like, question) in self._wanted:
            return {"value": self._wanted[like, question]}
        if question == self._listing:
            return {"value": self._records[like]}
        if isinstance(question, system.ReadFile):
            return {"value": system.FileState(True, sha256=hashlib.sha256().hexdigest())}
        if question in self._values:
            return {"value": self._values[question]}
        if isinstance(question, system.ReadFiles | ReadStateGists):
            return {"value": {}}
        return {"error": "it is not simulated"}

    def _text(self, like: str, question: object) -> str:
        if (like, question) not in self._texts:
            reply = self._reply(like, question)
            self._texts[like, question] = json.dumps(reply, default=dataclasses.asdict)
        return self._texts[like, question]

    def ask(self, cluster, queries, together):
        known = {}
        replies = {}
        for query in queries:
            assert query.program
            like = "head1" if query.host == "head1" else "n1"
            texts = [self._text(like, question) for question in query.questions]
            out = f"\n{MARKER}" + "\t".join([json.dumps([0.0] * len(texts)), *texts])
            replies[query.host] = query.read(0, out.encode(), b"", 0, 0, known)
        return replies


def plan_seconds(folder: Path, nodes: int) -> float:
    file = write(folder, nodes, 2_000)
    transport.current = Simulated(file)
    started = time.process_time()
    result = hpcdeploy.plan(hpcdeploy.load(file))
    if not result.ok or result.changes:
        sys.exit(f"The simulated hosts are not in step: {result.problems}, {result.changes[:3]}")
    return time.process_time() - started


def history_bytes(folder: Path) -> float:
    """Each run adds a user and changes a partition, and every tenth adds a node."""
    sizes = []
    for run in range(SAMPLED_RUNS + 1):
        cluster = loader.load(write(folder, 1_000 + run // 10, 2_000 + run, 60 + run))[0]
        state = Snapshot(cluster.document.text, desired_state(cluster, {}, cluster.hosts.values()))
        chunks.write_state(folder / f"history/{run}.state.gz", state.packed())
        chunks.write_file(folder / f"history/{run}.json", b"an entry fits in one block")
        sizes.append(sum(file.stat().st_blocks * 512 for file in folder.glob("history/**/*")))
    return sizes[0] + (sizes[-1] - sizes[0]) / SAMPLED_RUNS * (RUNS - 1)


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        large = plan_seconds(Path(name), 10_000)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print(f"plan of 10,000 nodes: {large:.0f} s of CPU")
        print(f"peak memory {peak / 1e9:.2f} GB    target: under 1")
        stored = history_bytes(Path(name))
    print(f"history of {RUNS:,} runs of 1,000 nodes: {stored / 1e6:.0f} MB    target: at most 100")
    return peak >= 1e9 or stored > 100e6


if __name__ == "__main__":
    sys.exit(main())
