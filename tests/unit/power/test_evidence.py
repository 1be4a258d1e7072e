"""`node evidence`, on simulated hosts."""

import tarfile
from dataclasses import replace

from hpcdeploy.agent.healing import record
from hpcdeploy.agent.probe.command import Output
from tests.unit.power.conftest import PASSWORD

RECORDS = "/var/lib/hpcdeploy/test/nodes.json"
ONE_GPU = """<nvidia_smi_log><attached_gpus>1</attached_gpus>
<gpu id="00000000:17:00.0"><serial>111</serial></gpu></nvidia_smi_log>"""


def gather(site, output):
    head = site.hosts["head1"]
    records = record.loads(head.text(RECORDS))
    had = {"gpu.count": "13128b:0000:17:00.0=111 0000:ca:00.0=222=8"}
    head.write(RECORDS, record.dumps({**records, "node1": replace(records["node1"], had=had)}))
    document = site.run("node evidence", "node1", "-o", str(output))
    with tarfile.open(output) as archive:
        texts = {one.name: archive.extractfile(one).read().decode() for one in archive}
    return document, {name.removeprefix("node1/"): text for name, text in texts.items()}


def test_a_gpu_that_has_vanished_is_named_with_its_slot_and_serial(site, tmp_path):
    site.hosts["node1"].outputs |= {
        "nvidia-smi -q -x": Output(0, ONE_GPU, ""),
        "/sys/bus/pci/slots": Output(0, "3/address:0000:17:00\n7/address:0000:ca:00\n", ""),
    }
    _, texts = gather(site, tmp_path / "a.tar.gz")
    assert "0000:17:00.0  serial 111  slot 3  present" in texts["summary.txt"]
    assert "0000:ca:00.0  serial 222  module 8, slot 7  lost" in texts["summary.txt"]


def test_of_a_dead_host_it_has_what_the_controller_and_the_bmc_know(site, tmp_path):
    site.hosts["node1"].has_power = False
    site.clock.advance(600)
    document, texts = gather(site, tmp_path / "a.tar.gz")
    assert texts["bmc-events.txt"] == "The events of node1\n"
    assert "host.silent" in texts["history.txt"]
    assert "serial 222  module 8  not seen" in texts["summary.txt"]
    assert "nvidia-bug-report.log: node1 does not answer" in texts["summary.txt"]
    assert "kernel.log" in document["missing"]


def test_the_archive_is_private_and_holds_no_secret(site, tmp_path):
    report = f"Xid 79\nipmitool -P {PASSWORD}\npython train.py --token hf_{'a' * 30}\n"
    site.hosts["node1"].outputs["nvidia-bug-report.sh"] = Output(0, report, "")
    _, texts = gather(site, tmp_path / "a.tar.gz")
    hidden = "Xid 79\nipmitool -P ***\n(a line that may hold a secret)\n"
    assert texts["nvidia-bug-report.log"] == hidden
    assert (tmp_path / "a.tar.gz").stat().st_mode & 0o777 == 0o600


def test_the_events_of_another_hosts_bmc_are_left_out(site, tmp_path):
    site.edit(("200 + n", "201 + n"))
    document, texts = gather(site, tmp_path / "a.tar.gz")
    assert "bmc-events.txt" not in texts
    assert document["missing"]["bmc-events.txt"] == "its BMC address is that of node2"


def test_it_takes_one_host_and_overwrites_nothing(site, tmp_path):
    site.run("node evidence", "gpu", "-o", str(tmp_path / "a.tar.gz"), code=2)
    site.run("node evidence", "node1", "-o", str(site.file), code=2)
    assert site.file.read_text().startswith("version: 1")
