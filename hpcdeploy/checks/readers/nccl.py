"""Reads the tables of nccl-tests, and NCCL's own log."""

import re
from dataclasses import dataclass

# The lines of a log that `read_routes` looks at.
ROUTE_LINES = r"NCCL INFO .*(Using| via )"
_NUMBER = r"\s+(\d[\d.e+-]*)"
# The columns between the count and the time differ by version and by collective.
_ROW = re.compile(
    rf"(?m)(?:^|>:)\s*(\d+)\s+\d+\s+[a-z]\w*(?:\s+[a-z]+)?(?:\s+-?\d+)??{_NUMBER * 3}\s+(\S+){_NUMBER * 3}\s+(\S+)\s*$"
)
TABLE_LINES = r"^\s*\d+\s+\d+\s+[a-z]|^# (Out of|Avg)|Test NCCL failure"


@dataclass(frozen=True)
class Row:
    """Out of place, which is how the tests' own summary counts."""

    size: int
    algorithm: float
    bus: float
    wrong: int


@dataclass(frozen=True)
class Table:
    rows: list[Row]
    average: float | None
    # The hosts that reported a failure, once for each line.
    failed: list[str]


def read_tables(text: str) -> list[Table]:
    tables = []
    for run in re.split(r"(?m)^# nccl-tests version.*", text):
        # Old versions give the size of the error, as 1e-06, and count only what is out of bounds.
        beyond = int(match[1]) if (match := re.search(r"Out of bounds values : (\d+)", run)) else 0
        rows = [
            Row(
                int(row[0]),
                float(row[2]),
                float(row[3]),
                beyond + sum(int(n) for n in (row[4], row[8]) if n.isdigit()),
            )
            for row in _ROW.findall(run)
        ]
        average = re.search(r"Avg bus bandwidth\s*:\s*([\d.]+)", run)
        if run.strip():
            tables.append(
                Table(
                    rows,
                    float(average[1]) if average else None,
                    re.findall(r"(?m)^(\S+): Test NCCL failure", run),
                )
            )
    return tables


@dataclass(frozen=True)
class Routes:
    # For each channel that leaves the host: its network, such as `IB` or `Socket`, and whether it
    # has GPUDirect.
    channels: list[tuple[str, bool]]
    adapters: frozenset[str]
    bootstrap: frozenset[str]
    sockets: frozenset[str]
    # Whether NVLink joins the hosts.
    over_nvlink: bool = False


def read_routes(log: str) -> Routes:
    """`Using network IB` proves nothing: it is printed even when every channel stays inside the
    host.
    """

    def used(kind: str, name: str) -> frozenset[str]:
        lists = re.findall(rf"NCCL INFO {kind} ?: Using ([^;\n]*)", log)
        return frozenset(found for listed in lists for found in re.findall(name, listed))

    interface = r"(?:^|\]| )([\w.@-]+):[0-9a-f]"
    channels = [
        (network, "GDRDMA" in rest) for network, rest in re.findall(r" via NET/([^/\n]+)(.*)", log)
    ]
    return Routes(
        channels,
        # An adapter's direct path to a GPU is listed as a device of its own.
        frozenset(name.removesuffix("_dma") for name in used("NET/IB", r"\[\d+\]([\w.-]+):\d")),
        used("Bootstrap", interface),
        used("NET/Socket", interface),
        " via P2P/MNNVL" in log,
    )
