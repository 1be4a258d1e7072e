"""Lets a job's hosts reach each other over SSH. Each declared user with a shared home gets a key."""

from hpcdeploy.agent.jobs.launch import KEY
from hpcdeploy.components.component import Site, component, shared_by_hosts, template
from hpcdeploy.spec.cluster import Host, Mounts
from hpcdeploy.state.parts import Resources
from hpcdeploy.state.resources import File, Folder, JobKey, Resource


@component("scheduler", "software")
def ssh_jobs(site: Site, host: Host) -> Resources:
    cluster = site.cluster
    if len(cluster.hosts) < 2 or not host.manages("users") or not cluster.spec.scheduler:
        return Resources()
    return _keys(site, cluster.mounts_of(host), host.has("controller", "login", "compute"))


@shared_by_hosts
def _keys(site: Site, mounts: Mounts, is_client: bool) -> Resources:
    homes = {name: user.home_of(name) for name, user in sorted(site.cluster.spec.users.items())}
    keys = [
        _key(site, name, home, storage)
        for name, home in homes.items()
        if (storage := mounts.storage_of(home))
    ]
    return Resources.of((*(_client_settings(site) if keys and is_client else ()), *keys))


@shared_by_hosts
def _client_settings(site: Site) -> tuple[Resource, ...]:
    names = " ".join(host.name for host in site.cluster.with_role("compute"))
    text = template("ssh-jobs.conf", names=names, key=KEY)
    folder = "/etc/ssh/ssh_config.d"
    return Folder(name=folder), File(name=f"{folder}/hpcdeploy.conf", content=text.encode())


@shared_by_hosts
def _key(site: Site, name: str, home: str, storage: str) -> JobKey:
    user, subnets = (
        site.cluster.spec.users[name],
        sorted(str(n.subnet) for n in site.cluster.spec.networks.values()),
    )
    options = ",".join(
        [
            "restrict",
            "pty",
            "port-forwarding",
            *([f'from="{",".join(subnets)}"'] if subnets else []),
        ]
    )
    return JobKey(
        name=f"key for the jobs of {name}",
        home=home,
        uid=user.uid,
        gid=user.gid or user.uid,
        key=KEY,
        options=options,
        # As the user, who is asked for by name: this may depend on nothing else.
        undo=(
            f'timeout 20 runuser -u {name} -- sh -c \'sed -i "/ hpcdeploy-jobs$/d" '
            "~/.ssh/authorized_keys' || true"
        ),
        storage=storage,
        remedy=f"Check that {name} owns {home} and may write there.",
    )
