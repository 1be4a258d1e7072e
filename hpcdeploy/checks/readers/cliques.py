"""Which NVLink domain each GPU is in, as nvidia-smi says."""

import re

from hpcdeploy.agent.probe.command import Run

# The names of the query's fields differ by driver, and the XML's do not.
CLIQUES = Run(
    "xml=$(nvidia-smi -q -x); printf '%s\\n' \"$xml\" | grep -E '<gpu id|cliqueId|clusterUuid'",
    seconds=60,
)


def read_cliques(xml: str) -> list[str | None]:
    """For each GPU, its cluster's UUID and its clique. GPUs reach each other if both are equal.

    None for a GPU whose NVLinks end in its own host, or that has not joined its fabric.
    """
    cliques: list[str | None] = []
    for gpu in xml.split("<gpu id")[1:]:
        cluster = re.search(r"<clusterUuid>([0-9a-f-]+)<", gpu)
        clique = re.search(r"<cliqueId>(\d+)<", gpu)
        if cluster and clique and cluster[1].strip("0-"):
            cliques.append(f"{cluster[1]}.{clique[1]}")
        else:
            cliques.append(None)
    return cliques
