"""What `lint` finds in a file that names OpenPBS."""

from hpcdeploy.schedulers.qsub_rules import inexpressible, unwritable
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.rules.rule import MANAGE, Findings, rule


@rule(*MANAGE)
def pbs_can_express_the_file(cluster: Cluster) -> Findings:
    # From PBS_MAXQUEUENAME and the server's check of a queue's name.
    remedy = "Use up to 15 characters, and start with a letter."
    return inexpressible(cluster, r"[A-Za-z][\w.-]{0,14}", remedy)


@rule()
def native_keys_can_be_set(cluster: Cluster) -> Findings:
    owned = ("queue_type", "resources_available.queues")
    what = "a backslash at the end, nor both kinds of quote"
    return unwritable(cluster, owned, r"""\\$|".*'|'.*\"""", what)
