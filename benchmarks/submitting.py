"""Times `submit --wait` of a trivial job against `sbatch --wait` of the script that it wrote, on a
lab's login host.

The commands take turns. Exits 1 if the target is missed. The lab needs root.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

HPCDEPLOY = str(Path(sys.executable).with_name("hpcdeploy"))
TURNS, TARGET = 7, 1.5
FILE = """\
version: 1
name: bench
os: debian-12
connection: lab
networks: {cluster: {subnet: 10.77.0.0/24}}
nodes:
  head: {hosts: head1, roles: [controller, login], addresses: {cluster: 10.77.0.1}}
  compute: {hosts: node1, addresses: {cluster: 10.77.0.11}, cpus: 2}
storage: {home: {kind: external, path: /home}}
users: {ada: {uid: 2001}}
scheduler: {kind: slurm}
environments: {tools: {packages: [bzip2]}}
"""
COMMANDS = ("hpcdeploy submit --env tools --wait -- true", "sbatch --wait job.sh")


def hpcdeploy(*arguments: object) -> str:
    return subprocess.run(
        [HPCDEPLOY, *map(str, arguments)], check=True, capture_output=True, text=True
    ).stdout


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "lab.yaml")).write_text(FILE)

        def as_user(script: str) -> str:
            return hpcdeploy("lab", "exec", file, "head1", "--", "su", "-", "ada", "-c", script)

        def seconds(command: str) -> float:
            # Timed on the host, once the job before has left the node.
            idle = "until [ $(sinfo -h -o %T) = idle ]; do sleep 0.2; done; sleep 1"
            return float(
                as_user(
                    f"set -e; {idle}; TIMEFORMAT=%R; {{ time {command} >/dev/null 2>&1; }} 2>&1"
                )
            )

        try:
            hpcdeploy("lab", "up", file)
            hpcdeploy("apply", file, "--no-validate")
            as_user("hpcdeploy submit --env tools --dry-run -- true > job.sh")
            turns = [[seconds(command) for command in COMMANDS] for _ in range(TURNS)]
        finally:
            hpcdeploy("lab", "down", file)
    ours, theirs = map(statistics.median, zip(*turns, strict=True))
    print(f"Medians of {TURNS} turns on {os.cpu_count()} CPUs")
    print(
        f"submit --wait {ours:.2f} s, sbatch --wait {theirs:.2f} s: {ours / theirs:.2f}    target: "
        f"at most {TARGET}"
    )
    return ours / theirs > TARGET


if __name__ == "__main__":
    sys.exit(main())
