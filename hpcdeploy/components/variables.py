"""The cluster's and the group's variables, for logins.

Modules and Slurm's task prolog carry them into jobs.
"""

from collections.abc import Iterator

from hpcdeploy.agent.jobs.site import GROUP_VARIABLES
from hpcdeploy.components.component import Site, component, template
from hpcdeploy.spec.cluster import Host
from hpcdeploy.spec.traffic import cluster_variables
from hpcdeploy.state.resources import File, Resource


@component("base")
def variables(site: Site, host: Host) -> Iterator[Resource]:
    if values := cluster_variables(site.cluster) | host.group.spec.variables:
        content = template("variables.sh", variables=values)
        yield File(name=GROUP_VARIABLES, content=content.encode(), private=True)
