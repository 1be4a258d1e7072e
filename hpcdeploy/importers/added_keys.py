"""The keys in which the slurm.conf of an imported file will differ from its source."""

from collections.abc import Iterator

from hpcdeploy.base.problems import Problem
from hpcdeploy.importers.site import SlurmSource
from hpcdeploy.schedulers.slurm import conf
from hpcdeploy.spec.cluster import Cluster

# The file has these in its own words, and the import says where it could not keep them.
_NATIVE = ("ClusterName", "SlurmctldHost")
# hpcdeploy's values for these are Slurm's defaults.
_DEFAULTS = ("SlurmdSpoolDir", "SlurmctldPidFile", "SlurmdPidFile")
_SCRIPTS = {
    "Prolog": f"{conf.FOLDER}/job-prolog",
    "Epilog": f"{conf.FOLDER}/job-epilog",
    "EpilogSlurmctld": f"{conf.FOLDER}/controller-epilog",
}


def added_keys(source: SlurmSource, cluster: Cluster) -> Iterator[Problem]:
    if not cluster.spec.scheduler or not cluster.controller:
        return
    own = conf.site_settings(cluster)
    differing = sorted(
        key
        for key, text in conf.settings(cluster).items()
        if key not in _NATIVE and text not in (source.values.get(key.lower()), own.get(key.lower()))
    )
    added = [key for key in differing if key.lower() not in source.values and key not in _DEFAULTS]
    changed = [key for key in differing if key.lower() in source.values]
    # The key stays as it is, but the script that it names does not.
    replaced = [path for key, path in _SCRIPTS.items() if source.values.get(key.lower()) == path]
    deeds = [
        f"{verb} {', '.join(keys)}"
        for verb, keys in (("adds", added), ("changes", changed), ("writes its own", replaced))
        if keys
    ]
    if deeds:
        message = f"Once `scheduler` is managed, hpcdeploy {', and '.join(deeds)}."
        remedy = "Read `hpcdeploy plan FILE --diff` before you adopt the scheduler."
        yield Problem("added", message, remedy, "warning", *source.place)
