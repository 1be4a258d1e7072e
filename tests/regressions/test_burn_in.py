"""A burn-in finds what only shows under load, and pins it on its part."""

import json
import signal

import pytest

from tests.regressions.gpu_hosts import HOSTS, printing, rails, smi
from tests.support import checks, needs_root

pytestmark = [needs_root, pytest.mark.regressions]

BURN_IN = ("--level", "burn-in", "--for", "10s")
SECOND_FAILS = {"gpu1": "pass", "gpu2": "fail"}
# The rail to GPU memory is slow at gpu2, whichever end it is.
WRITE_BW = """
case "$(hostname) $*" in *--help) echo --use_cuda_bus_id; exit ;;
gpu2*mlx5_3*--use_cuda* | *mlx5_3*--use_cuda*10.77.0.12) rate=90 ;; *) rate=380 ;; esac
echo " #bytes #iterations BW peak[Gb/sec] BW average[Gb/sec] MsgRate[Mpps]"
echo " 65536 1000 0.00 $rate 0.7"
"""


def from_the_second_call(before, after):
    return f"if mkdir /opt/called 2>/dev/null; then\n{before}\nelse\n{after}\nfi"


@pytest.mark.parametrize("fault", [{"last": 400}, {"bad_words": 3}], ids=["fades", "memory"])
def test_a_gpu_that_goes_wrong_under_load_is_in_the_report_with_its_serial(gpus, fault, tmp_path):
    with_serials = smi().replace("<mig_mode>", "<serial>1654922006536</serial><mig_mode>")
    gpus.everywhere(nvidia__smi=with_serials)
    gpus.measures(["gpu2"], burned=fault)
    assert gpus.verdicts("gpu.burn", *BURN_IN, "--html", tmp_path / "report") == SECOND_FAILS
    assert "GPU 7" in gpus.messages
    assert "0000:07:00.0<td>1654922006536" in (tmp_path / "report").read_text()


def test_an_xid_that_comes_meanwhile_fails(gpus):
    xid = "echo 'NVRM: Xid (PCI:0000:07:00): 79, GPU has fallen off the bus.'"
    gpus.install_programs("gpu2", dmesg=from_the_second_call("true", xid))
    assert gpus.verdicts("gpu.counters", *BURN_IN) == SECOND_FAILS


def test_a_port_that_flaps_meanwhile_fails(gpus):
    gpus.everywhere(
        ibstat="echo mlx5_0", ibv_devinfo=rails(), perfquery="echo LinkDownedCounter:.0"
    )
    flaps = from_the_second_call("echo LinkDownedCounter:.0", "echo LinkDownedCounter:.1")
    gpus.install_programs("gpu2", perfquery=flaps)
    assert gpus.verdicts("net.rdma.counters", *BURN_IN) == SECOND_FAILS


def test_a_failure_of_dcgm_fails(gpus):
    for host, verdict in (("gpu1", "Pass"), ("gpu2", "Fail")):
        test = {"name": "memory", "results": [{"entity_id": 3, "status": verdict}]}
        report = {"DCGM Diagnostic": {"test_categories": [{"tests": [test]}]}}
        gpus.install_programs(host, dcgmi=printing(json.dumps(report)))
    assert gpus.verdicts("gpu.dcgm", *BURN_IN) == SECOND_FAILS


def test_a_rail_that_is_slow_only_from_gpu_memory_fails(gpus):
    gpus.declare(hosts="gpu[1-3]")
    gpus.everywhere(ibv_devinfo=rails(), ib_write_bw=WRITE_BW)
    assert gpus.verdicts("net.rdma.gpudirect", *BURN_IN) == SECOND_FAILS | {"gpu3": "pass"}
    assert "mlx5_3" in gpus.messages


def test_swapped_cables_fail(gpus):
    gpus.declare(hosts="gpu[1-3]")
    switch = 'echo "Guid:...0x${2#mlx5_}"'
    gpus.everywhere(ibv_devinfo=rails(), smpquery=switch)
    gpus.install_programs("gpu2", smpquery=f"{switch} | tr 12 21")
    assert gpus.verdicts("net.cabling", *BURN_IN) == SECOND_FAILS | {"gpu3": "pass"}


def test_a_stopped_run_has_shown_its_progress_and_keeps_its_rounds(gpus):
    flags = ("--only", "host.burn", "--level", "burn-in", "--for", "20s")
    with gpus.started("validate", *flags, env=gpus.variables) as run:
        run.until("round 2 of 4")
        run.process.send_signal(signal.SIGINT)
        assert checks(run.end(130), "pass")["host.burn"] == HOSTS[:2]


def test_port_errors_fail_a_quick_run(gpus):
    gpus.everywhere(ibstat="echo mlx5_0", perfquery="echo SymbolErrorCounter:...0")
    gpus.install_programs("gpu2", perfquery="echo SymbolErrorCounter:...60000")
    failed = checks(gpus.run("validate", "--only", "net"), "fail")
    assert failed.get("net.rdma.errors") == ["gpu2"]


def test_slow_storage_is_found_by_a_full_run(gpus):
    gpus.declare(hosts="gpu[1-3]", group={"scratch": "/opt/scratch"})
    for host, rate in zip(HOSTS, (2e9, 1e8, 2e9), strict=True):
        jobs = [{"jobname": way, way: {"bw_bytes": rate}} for way in ("write", "read")]
        gpus.sh(host, "install -d -m 1777 /opt/scratch")
        gpus.install_programs(host, fio=printing(json.dumps({"jobs": jobs})))
    document = gpus.run("validate", "--only", "storage", "--level", "full")
    assert checks(document, "warn").get("storage.speed") == ["gpu2"]
