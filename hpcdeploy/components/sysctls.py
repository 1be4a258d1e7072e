"""Kernel settings: those that follow from the networks, and the site's own."""

from collections.abc import Iterator, Mapping

from hpcdeploy.components.component import Site, component, shared_by_hosts, template
from hpcdeploy.spec.cluster import Group, Host
from hpcdeploy.state.resources import Command, File, Folder, Resource, excused

# A buffer holds what the fastest link carries in this time, which covers a busy switch and a late
# receiver.
_SECONDS = 0.01
_LEAST, _MOST = 2**24, 2**30
# The kernel starts to drop neighbours at 512, and refuses more than 1024.
_NEIGHBOURS = 512


@component("network")
def tuning(site: Site, host: Host) -> Iterator[Resource]:
    yield from _tuning(
        site, tuple(host.addresses), tuple(_own(site, host.group)) if host.manages("base") else ()
    )


@component("base")
def sysctls(site: Site, host: Host) -> Iterator[Resource]:
    yield from _sysctls(site, host.group)


def _own(site: Site, group: Group) -> dict[str, str]:
    return dict(sorted((site.cluster.spec.sysctls | group.spec.sysctls).items()))


@shared_by_hosts
def _sysctls(site: Site, group: Group) -> tuple[Resource, ...]:
    return _settings("91-hpcdeploy", "sysctls", _own(site, group))


@shared_by_hosts
def _tuning(
    site: Site, names: tuple[str, ...], overridden: tuple[str, ...]
) -> tuple[Resource, ...]:
    values = {}
    if speed := max((site.cluster.spec.networks[name].speed or 0 for name in names), default=0):
        size = min(max(1 << (int(speed * _SECONDS) - 1).bit_length(), _LEAST), _MOST)
        values = dict.fromkeys(("net.core.rmem_max", "net.core.wmem_max"), str(size))
        values |= {
            "net.ipv4.tcp_rmem": f"4096 131072 {size}",
            "net.ipv4.tcp_wmem": f"4096 16384 {size}",
        }
    if (
        count := sum(
            name in host.addresses for host in site.cluster.hosts.values() for name in names
        )
    ) > _NEIGHBOURS:
        room = 1 << count.bit_length()
        for family in sorted(
            {f"ipv{site.cluster.spec.networks[name].subnet.version}" for name in names}
        ):
            values |= {
                f"net.{family}.neigh.default.gc_thresh{n}": str(room << n - 1) for n in (1, 2, 3)
            }
    return _settings(
        "90-hpcdeploy-network",
        "network sysctls",
        {k: v for k, v in values.items() if k not in overridden},
    )


def _settings(stem: str, name: str, values: Mapping[str, str]) -> tuple[Resource, ...]:
    if not values:
        return ()
    path, values = (
        f"/etc/sysctl.d/{stem}.conf",
        {key: " ".join(value.split()) for key, value in values.items()},
    )
    return (
        Folder(name="/etc/sysctl.d"),
        File(name=path, content=template("sysctl.conf", values=values).encode()),
        Command(
            name=name,
            guard=excused("a container has its machine's kernel")
            + template("sysctl.sh", values=values),
            script=f"sysctl -q -p {path}",
            remedy="Check that the kernel has the setting and takes the value.",
        ),
    )
