"""The schedulers, by their `kind` in the cluster file."""

from hpcdeploy.agent.schedulers.gridengine import GridEngine
from hpcdeploy.agent.schedulers.interface import Scheduler
from hpcdeploy.agent.schedulers.pbs import Pbs
from hpcdeploy.agent.schedulers.slurm import Slurm

SCHEDULERS: dict[str, Scheduler] = {"slurm": Slurm(), "gridengine": GridEngine(), "pbs": Pbs()}
