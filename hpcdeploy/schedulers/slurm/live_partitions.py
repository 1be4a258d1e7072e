"""What an admin has changed in a running partition. Its state is theirs, and the rest is drift.

slurmctld forgets both whenever it starts.
"""

from dataclasses import replace

from hpcdeploy.components.component import Site, template
from hpcdeploy.state.resources import Service


def watched(site: Site, slurmctld: Service) -> Service:
    states = {
        name: value.lower()[:5]
        for name, partition in site.cluster.partitions.items()
        for key, value in partition.settings.items()
        if key.lower() == "state" and value
    } | dict.fromkeys(site.closing, "drain")
    declared = "\n".join(f"{name} {state}" for name, state in states.items())

    def script(step: str) -> str:
        return template("live-partitions.sh", step=step, kept=slurmctld.stamp, declared=declared)

    return replace(
        slurmctld, before=script("before"), after=script("after"), current=script("current").strip()
    )
