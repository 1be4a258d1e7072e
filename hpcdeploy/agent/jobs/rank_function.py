"""Writes the function of a job's script that each rank runs."""

from __future__ import annotations

from collections.abc import Sequence

from hpcdeploy.agent.jobs import launchers
from hpcdeploy.agent.jobs.entering import activation, entering_snapshot, inside
from hpcdeploy.agent.jobs.request import Placed
from hpcdeploy.agent.jobs.site import GROUP_VARIABLES, JobSite
from hpcdeploy.agent.schedulers.direct import Direct
from hpcdeploy.agent.schedulers.interface import Runner

# What srun and mpiexec call a rank, and its place on its host.
_RANKS = {
    "srun": ("SLURM_PROCID", "SLURM_LOCALID"),
    "openmpi": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    "mpich": ("PMI_RANK", "MPI_LOCALRANKID"),
}
# The rest of torchrun's variables. Lightning goes by RANK only if TORCHELASTIC_RUN_ID is set.
_AS_TORCHRUN = """\
export NODE_RANK=$((RANK / LOCAL_WORLD_SIZE)) GROUP_WORLD_SIZE=$((WORLD_SIZE / LOCAL_WORLD_SIZE))
export GROUP_RANK=$NODE_RANK ROLE_NAME=default ROLE_RANK=$RANK ROLE_WORLD_SIZE=$WORLD_SIZE
export TORCHELASTIC_RUN_ID=$MASTER_PORT TORCHELASTIC_RESTART_COUNT=0 TORCHELASTIC_MAX_RESTARTS=0"""
_ALONE = """\
# One process runs as it would by hand. With these, many programs would start NCCL.
unset RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE NODE_RANK MASTER_ADDR MASTER_PORT TF_CONFIG
unset GROUP_RANK GROUP_WORLD_SIZE ROLE_NAME ROLE_RANK ROLE_WORLD_SIZE "${!TORCHELASTIC_@}\""""
# With --per-node, a program that is not known may start it.
_UNSEEN = launchers.Launcher("torchrun", None)
# Below the prefix, a folder with a sitecustomize.py.
TRACEABLE = "libexec/python"
# NCCL lets a variable win over its files, so what the user or the site wrote there is passed on.
_OWN_NCCL_INTERFACE = """\
nccl_link=$(sed -sn '/^# BEGIN hpcdeploy/,/^# END hpcdeploy/d; s/^NCCL_SOCKET_IFNAME=//p' \\
  "${NCCL_CONF_FILE:-$HOME/.nccl.conf}" /etc/nccl.conf 2>/dev/null | awk 'NR == 1' | tr -d '\\r')"""


def rank_function(site: JobSite, runner: Runner, placed: Placed, words: Sequence[str]) -> list[str]:
    """`words` is the command, quoted for bash."""
    shape = placed.shape
    lines = ["set -e"]
    if site.group_variables and not runner.starts_ranks:
        lines.append(f"[ ! -e {GROUP_VARIABLES} ] || source {GROUP_VARIABLES}")
    lines += [activation(site, placed), *entering_snapshot(placed)]
    starter = "srun" if runner.starts_ranks else placed.request.mpi and placed.software.mpi
    if numbers := _RANKS.get(starter or ""):
        lines.append(f"export RANK=${numbers[0]} LOCAL_RANK=${numbers[1]}")
    threads = shape.cpus or ("$(nproc)" if isinstance(runner, Direct) else 1)
    command = placed.request.command
    launcher = launchers.find(command) if shape.per_node else None
    if launcher and shape.cpus:
        threads = max(shape.cpus // (shape.gpus or 1), 1)
    lines.append(
        f"export LOCAL_WORLD_SIZE={shape.ranks} OMP_NUM_THREADS=${{OMP_NUM_THREADS:-{threads}}}"
    )
    lines += _AS_TORCHRUN.splitlines()
    if shape.gpus:
        lines.append("export CUDA_DEVICE_ORDER=${CUDA_DEVICE_ORDER:-PCI_BUS_ID}")
    elif runner.starts_ranks:
        # A directive may have asked for some.
        lines.append('[ -n "$SLURM_JOB_GPUS$SLURM_STEP_GPUS" ] || export CUDA_VISIBLE_DEVICES=')
    else:
        lines.append("export CUDA_VISIBLE_DEVICES=")
    if runner.starts_ranks:
        lines += _for_watching(site, placed)
    if placed.software.may_have("tensorflow"):
        config = """'{"cluster": {"worker": ['$TF_WORKERS']}, "task": {"type": "worker", "index": '$RANK'}}'"""
        lines.append(f"export TF_CONFIG={config}; unset TF_WORKERS")
    lines += _interfaces(placed)
    if launcher:
        first, flags = launchers.rendezvous(launcher, command, shape.nodes, shape.gpus)
        lines += first
        if flags:
            words = [*words[: launcher.position], *flags, *words[launcher.position :]]
    elif shape.per_node:
        lines += launchers.rendezvous(_UNSEEN, command, shape.nodes, shape.gpus)[0]
    elif shape.nodes * shape.ranks == 1 and not placed.request.mpi:
        lines += _ALONE.splitlines()
    lines.append(
        " ".join(["exec", *inside(site, placed, *(["--nv"] if shape.gpus else [])), *words])
    )
    once = "once for each GPU" if shape.gpus and not shape.per_node else "once on each host"
    return [f"# This runs {once}.", "rank() {", *(f"  {line}" for line in lines), "}"]


def _for_watching(site: JobSite, placed: Placed) -> list[str]:
    lines = ["export PYTHONUNBUFFERED=${PYTHONUNBUFFERED-1}"]
    # In an image, the user's rights over its namespace suffice.
    if not placed.software.image:
        folder = f"{site.prefix}/{TRACEABLE}"
        lines += [
            "# Under Yama, a rank has to allow that its stack is read.",
            "! grep -qsx 1 /proc/sys/kernel/yama/ptrace_scope || "
            f"export PYTHONPATH={folder}${{PYTHONPATH:+:$PYTHONPATH}}",
        ]
    return lines


def _interfaces(placed: Placed) -> list[str]:
    if not (subnet := placed.subnet):
        return []
    lines = [
        "# Traffic keeps to the cluster's network, unless you or the site chose another.",
        f"cluster_link=$(PATH=$PATH:/usr/sbin ip -o address show to {subnet} | awk 'NR == 1 "
        f"{{print $2}}')",
        *_OWN_NCCL_INTERFACE.splitlines(),
        'if [ -n "$cluster_link" ]; then',
        # After a first =, NCCL takes the name as whole and not as a prefix.
        '  export NCCL_SOCKET_IFNAME="${NCCL_SOCKET_IFNAME:-${nccl_link:-=$cluster_link}}"',
        '  export GLOO_SOCKET_IFNAME="${GLOO_SOCKET_IFNAME:-$cluster_link}"',
    ]
    if placed.software.may_have("openmpi"):
        include = "OMPI_MCA_btl_tcp_if_include"
        lines.append(
            f'  [ -n "$OMPI_MCA_btl_tcp_if_exclude${include}" ] || export {include}=$cluster_link'
        )
    if placed.software.may_have("mpich"):
        lines.append('  export FI_TCP_IFACE="${FI_TCP_IFACE:-$cluster_link}"')
    return [*lines, "fi"]
