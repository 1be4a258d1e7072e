"""With `kind: none`, a job reaches its hosts over SSH. Each declared user gets a key for that, in a
shared home.
"""

from collections.abc import Iterator

from hpcdeploy.agent.jobs.launch import KEY
from hpcdeploy.components.component import Site, component, shared_by_hosts, template
from hpcdeploy.spec.cluster import Host
from hpcdeploy.state.resources import Command, Resource


@component("scheduler", "software")
def ssh_jobs(site: Site, host: Host) -> Iterator[Resource]:
    cluster = site.cluster
    if len(cluster.hosts) < 2 or not host.manages("users"):
        return
    for name, user in sorted(cluster.spec.users.items()):
        home = user.home_of(name)
        if storage := cluster.storage_of(host, home):
            yield _key(site, name, home, storage)


@shared_by_hosts
def _key(site: Site, name: str, home: str, storage: str) -> Command:
    user, subnets = (
        site.cluster.spec.users[name],
        sorted(str(n.subnet) for n in site.cluster.spec.networks.values()),
    )
    options = ",".join(["restrict", *([f'from="{",".join(subnets)}"'] if subnets else [])])
    values = {
        "home": home,
        "key": f"{home}/{KEY}",
        "options": options,
        "uid": user.uid,
        "gid": user.gid or user.uid,
    }
    return Command(
        name=f"key for the jobs of {name}",
        guard=template("job-key.sh", **values, write=False),
        script=template("job-key.sh", **values, write=True),
        # As the user, who is asked for by name: this may depend on nothing else.
        undo=(
            f'runuser -u {name} -- sh -c \'sed -i "/ hpcdeploy-jobs$/d" '
            "~/.ssh/authorized_keys' || true"
        ),
        storage=storage,
        isolated=True,
        remedy=f"Check that {name} owns {home} and may write there.",
    )


COMPONENTS = (ssh_jobs,)
