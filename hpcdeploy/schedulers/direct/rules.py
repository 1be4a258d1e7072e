"""What `lint` finds in a file with no scheduler."""

from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.rules.rule import Finding, Findings, rule
from hpcdeploy.spec.rules.scheduler import native_settings


@rule("scheduler")
def no_scheduler_has_no_keys(cluster: Cluster) -> Findings:
    given = cluster.spec.scheduler.model_fields_set if cluster.spec.scheduler else set()
    for key in sorted(given - {"kind", "settings"}):
        message = "`kind: none` has no use for this."
        yield Finding(("scheduler", key), "conflict", message, "Remove it.")
    for place, settings in native_settings(cluster):
        for key in settings:
            message = "There is no scheduler to read this."
            yield Finding((*place, key), "conflict", message, "Remove it, or add a scheduler.")
