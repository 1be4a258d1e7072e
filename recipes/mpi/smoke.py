"""Builds a sum in C, C++ and Fortran with OpenMP, and reduces it over two MPI ranks.

It uses the CPU only.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

C = r"""
#include <stdio.h>
#include <mpi.h>
int main(void) {
  int rank, size, mine = 0, total;
  MPI_Init(NULL, NULL);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
#pragma omp parallel num_threads(3) reduction(+ : mine)
  mine += rank + 1;
  MPI_Reduce(&mine, &total, 1, MPI_INT, MPI_SUM, 0, MPI_COMM_WORLD);
  if (!rank) printf("%d %d\n", size, total);
  return MPI_Finalize();
}
"""
FORTRAN = """
program threads
  integer :: total = 0
  !$omp parallel num_threads(3) reduction(+:total)
  total = total + 1
  !$omp end parallel
  print *, total
end program
"""
PYTHON = (
    "from mpi4py import MPI; w = MPI.COMM_WORLD; t = w.reduce(3 * w.rank + 3); "
    "w.rank or print(w.size, t)"
)

programs = Path(sys.prefix, "bin")
# Two ranks on this host, whoever runs them and whatever job they are in.
environment = {
    name: value for name, value in os.environ.items() if not name.startswith(("SLURM_", "PMI"))
}
environment |= {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "UCX_TLS": "self,sm",
}
environment |= {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,sm", "OMPI_MCA_plm_ssh_agent": "false"}


def run(folder, *command, expect=None):
    done = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=120
    )
    if done.returncode or (expect and done.stdout.split() != expect.split()):
        sys.exit(
            f"{' '.join(map(str, command))} gave {done.returncode}, not {expect}:\n"
            f"{done.stdout}{done.stderr}"
        )


with tempfile.TemporaryDirectory() as folder:
    for name, source in {"sum.c": C, "sum.cpp": C, "threads.f90": FORTRAN}.items():
        Path(folder, name).write_text(source)
    run(folder, programs / "gfortran", "-fopenmp", "threads.f90", "-o", "threads")
    run(folder, "./threads", expect="3")
    if not (programs / "mpiexec").exists():
        print("OpenMP computes on 3 threads; the MPI is the hosts' own, and was not run")
        sys.exit()
    launch = [
        programs / "mpiexec",
        *["--oversubscribe"] * (programs / "ompi_info").exists(),
        "-n",
        "2",
    ]
    for compiler, source in (("mpicc", "sum.c"), ("mpicxx", "sum.cpp")):
        run(folder, programs / compiler, "-fopenmp", source, "-o", "sum")
        run(folder, *launch, "./sum", expect="2 9")
    run(folder, *launch, sys.executable, "-c", PYTHON, expect="2 9")
print("C, C++ and mpi4py reduce over 2 ranks, and OpenMP computes on 3 threads")
