"""One rank of an MPI all-reduce. It is half a megabyte, so that it needs full-sized frames."""

import json
import os
from array import array

from mpi4py import MPI  # type: ignore[import-not-found]

world = MPI.COMM_WORLD
mine, total = array("d", [world.rank + 1]) * 65536, array("d", [0]) * 65536
world.Allreduce(mine, total)
# One write, so that the lines of ranks do not interleave.
os.write(
    1,
    json.dumps({"rank": world.rank, "world": world.size, "sums": [min(total), max(total)]}).encode()
    + b"\n",
)
