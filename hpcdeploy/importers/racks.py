"""`nvlink_domains`, from what is known of a site's racks."""

from collections.abc import Sequence

from hpcdeploy.importers.site import Selection, Site
from hpcdeploy.spec.topology import GPUS_IN_A_RACK, spans_hosts


def is_in_a_rack(site: Site, name: str) -> bool:
    return any(spans_hosts(gpus.model) for gpus in site.nodes[name].gpus)


def declare(site: Site, racks: Sequence[Sequence[str]]) -> None:
    digits = len(str(len(racks)))
    site.keys["nvlink_domains"] = {
        f"rack{number:0{digits}}": Selection(frozenset(hosts))
        for number, hosts in enumerate(racks, 1)
    }


def declare_blocks(site: Site) -> None:
    """Sites make a block of each rack. One that is larger than a rack tells nothing."""
    blocks = ([name for name in block if is_in_a_rack(site, name)] for block in site.blocks)
    racks = [hosts for hosts in blocks if hosts]
    sizes = [sum(g.number for name in hosts for g in site.nodes[name].gpus) for hosts in racks]
    if racks and max(sizes) <= GPUS_IN_A_RACK:
        declare(site, racks)
        site.keys["scheduler"] = site.keys.pop("scheduler")
        site.guesses.append("`nvlink_domains`: each block of topology.conf is taken to be a rack.")
