"""Which of the files in `scheduler.files` cannot be kept from users."""

from hpcdeploy.spec.models.scheduler import Scheduler

# Slurm's commands read these, as the user who runs them.
_NAMES = ("cli_filter.lua", "gres.conf", "mpi.conf", "oci.conf", "plugstack.conf", "topology.conf")
_KEYS = ("plugstackconfig", "srunepilog", "srunprolog", "taskepilog", "taskprolog")


def is_read_by_users(scheduler: Scheduler, name: str) -> bool:
    named = (value for key, value in scheduler.settings.items() if key.lower() in _KEYS)
    return name in _NAMES or any(path.rpartition("/")[2] == name for path in named)
