"""Gives the same answers to both runners of the node checks: `validate`, and the node itself."""

import contextlib
import io
import json
from dataclasses import asdict
from unittest import mock

from hpcdeploy.agent.health import local
from hpcdeploy.agent.probe.command import Output, Run
from hpcdeploy.agent.probe.system import Machine
from hpcdeploy.checks.engine.run import run_checks
from hpcdeploy.checks.store.evidence import Evidence, StoredEvidence
from hpcdeploy.cli import app
from hpcdeploy.components.health import expected_of
from tests.standins import driver_facts, nvlink_errors, nvlinks, printed, smi_xml

MACHINE = Machine("debian", "12", "x86_64", 96, 435161 * 2**20, "root", "root", True)
HUNG = TimeoutError("no answer in 15 s")


def ip_address(address="10.0.0.1", mtu=9000, up=True):
    flags = ["UP", "LOWER_UP"] if up else ["UP"]
    row = {"ifname": "eth0", "mtu": mtu, "flags": flags, "addr_info": [{"local": address}]}
    return json.dumps([row])


HEALTHY = {
    "host.disk": "5000000 9000000 4096 1000 2000 /\n",
    "net.links": ip_address(),
    "net.rdma": "",
    "net.rdma.errors": "uptime 3600\n",
    "gpu.state": smi_xml(),
    "gpu.driver": driver_facts(),
    "gpu.nvlink": nvlinks(*[18] * 8),
    "gpu.nvlink.errors": nvlink_errors(*[0] * 8),
    "gpu.xid": "newest 100.0\n",
}


def stored(answer):
    if isinstance(answer, Exception):
        return {"error": str(answer)}
    return {"value": asdict(printed(answer) if isinstance(answer, str) else answer)}


def validated(cluster, answers, only=(), had=None, level="quick", pieces=None):
    """`answers` and `had` are by host. Gives the survey and the results."""
    pieces = {"host": {name: {"value": asdict(MACHINE)} for name in answers}, **(pieces or {})}
    for host, own in answers.items():
        for name, answer in (HEALTHY | own).items():
            pieces.setdefault(name, {})[host] = stored(answer)
    record = StoredEvidence(
        format=1,
        cluster=cluster.name,
        level=level,
        only=list(only),
        user=None,
        hosts=list(answers),
        pieces=pieces,
        had=had or {},
    )
    hosts = [cluster.hosts[name] for name in answers]
    return run_checks(cluster, hosts, Evidence(record, cluster.document.path), lambda _: None)


def examined(cluster, answers, had=None):
    """What g1 finds by itself, if its commands answer so."""
    expected = expected_of(cluster, cluster.hosts["g1"])
    names = {question: name for name, question in local.questions_for(expected).items()}

    def answer(question):
        given = (HEALTHY | answers).get(names[question], Output(127, "", "not found"))
        if isinstance(given, Exception):
            raise given
        return printed(given) if isinstance(given, str) else given

    with mock.patch.object(Run, "answer", answer):
        return local.examine(expected, had)


def command(*words, code=0):
    """Runs hpcdeploy in this process, and gives its JSON document."""
    out = io.StringIO()
    with contextlib.redirect_stdout(out):
        ended = app.run([*map(str, words), "--json"])
    document = json.loads(out.getvalue())
    assert ended == code, document
    return document


def words(results, check):
    """The findings of one check, as `fail (slows-jobs): GPU 7 ...`."""
    return " ".join(
        f"{result.status}{f' ({result.harm.value})' if result.harm else ''}: {result.message}"
        for result in results
        if result.id == check
    )
