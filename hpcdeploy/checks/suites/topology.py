"""The racks and the switches are as the file says, so that Slurm places jobs by the truth."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from hpcdeploy.agent.health.checks import imex
from hpcdeploy.agent.health.result import Result, failed, not_judged, passed, warned
from hpcdeploy.agent.health.traits import Harm, Needs
from hpcdeploy.agent.probe.command import Output, Run
from hpcdeploy.base.hostlist import brief, natural
from hpcdeploy.checks.engine.registry import check
from hpcdeploy.checks.engine.survey import Survey, text_of
from hpcdeploy.checks.readers import fabric
from hpcdeploy.checks.readers.cliques import CLIQUES, read_cliques
from hpcdeploy.remote.ask import Unknown
from hpcdeploy.spec import topology
from hpcdeploy.spec.topology import Branch

_REDISCOVER = "`hpcdeploy init --discover` writes what is there."


def _texts(survey: Survey, name: str, hosts: Sequence[str], question: Run) -> dict[str, str]:
    answers = survey.recorded(name, dict.fromkeys(hosts, question))
    return {host: text_of(answer) for host, answer in answers.items()}


@check(
    "gpu.domain",
    "The GPUs of each NVLink domain are in one clique, which no other domain has, and IMEX "
    "connects all its hosts",
    needs=Needs.SIBLINGS,
    harm=Harm.BREAKS_JOBS,
)
def domain(survey: Survey) -> Iterator[Result]:
    cluster = survey.cluster
    hosts = [host.name for host in survey.hosts if host.name in topology.domain_of(cluster)]
    cliques = _texts(survey, "gpu.cliques", hosts, CLIQUES)
    views = _texts(survey, "gpu.imex.peers", hosts, imex.STATE)
    taken: dict[str, str] = {}
    for name, members in topology.domains(cluster).items():
        seen = {host: read_cliques(cliques[host]) for host in members if host in cliques}
        peers = {host: imex.read_peers(views[host]) for host in seen}
        by_address = dict(zip(topology.imex_peers(cluster, name), members, strict=True))
        findings = [*judge_cliques(name, seen, taken), *judge_peers(name, by_address, peers)]
        yield from findings
        named = {host for finding in findings for host in finding.hosts}
        if whole := [host for host in seen if host not in named]:
            is_whole = len(whole) == len(seen)
            said = f"is whole, with {len(members)} hosts" if is_whole else "has these hosts"
            yield passed(f"The NVLink domain {name} {said}.", hosts=whole)


def judge_cliques(
    name: str, cliques: Mapping[str, list[str | None]], taken: dict[str, str]
) -> Iterator[Result]:
    """`taken` has the domain of each clique so far, and gains this one."""
    if unread := [host for host, own in cliques.items() if not own]:
        yield not_judged("nvidia-smi lists no GPU.", hosts=unread)
    hosts = [host for host, own in cliques.items() if own]
    counts = Counter(clique for own in cliques.values() for clique in own if clique)
    if not counts:
        if hosts:
            remedy = "Look at the rack's NVLink switches. Without a rack, set `nvlink_domains: {}`."
            message = f"No GPU here has joined the NVLink domain {name}."
            yield failed(message, remedy=remedy, hosts=hosts, pinned=len(hosts) == 1)
        return
    usual, count = counts.most_common(1)[0]
    if 2 * count <= counts.total():
        message = f"The GPUs of {name} are in {len(counts)} NVLink cliques, and not in one."
        remedy = f"Correct `nvlink_domains`: {_REDISCOVER}"
        yield failed(message, remedy=remedy, hosts=hosts, pinned=False, harm=Harm.UNSURE)
        return
    odd = [host for host in hosts if set(cliques[host]) != {usual}]
    for host in odd:
        gpus = [f"GPU {index}" for index, own in enumerate(cliques[host]) if own != usual]
        message = f"{', '.join(gpus)}: not in the NVLink clique of the rest of {name}."
        remedy = "Look at the rack's NVLink partitions, or correct `nvlink_domains`."
        yield failed(message, remedy=remedy, hosts=[host], devices=gpus)
    if (other := taken.setdefault(usual, name)) != name:
        message = f"{name} and {other} are one NVLink clique, and IMEX does not connect the two."
        remedy = f"Correct `nvlink_domains`: {_REDISCOVER}"
        rest = [host for host in hosts if host not in odd]
        yield failed(message, remedy=remedy, hosts=rest, pinned=False, harm=Harm.UNSURE)


def judge_peers(
    name: str, by_address: Mapping[str, str], views: Mapping[str, list[imex.Peer]]
) -> Iterator[Result]:
    """`views` has what each host's IMEX says of its peers."""
    if silent := [host for host, peers in views.items() if not peers]:
        yield not_judged("Its IMEX lists no peer. Look at `gpu.imex`.", hosts=silent)
    lost: dict[str, list[str]] = {}
    for host, peers in views.items():
        if peers and len(peers) != len(by_address):
            message = f"Its IMEX has {len(peers)} hosts, and {name} has {len(by_address)}."
            remedy = "Correct /etc/nvidia-imex/nodes_config.cfg, and restart nvidia-imex."
            yield failed(message, remedy=remedy, hosts=[host])
            continue
        for peer in (peer for peer in peers if peer.state != "READY"):
            lost.setdefault(by_address.get(peer.address, peer.address), []).append(host)
    for peer_name, losers in lost.items():
        if views.get(peer_name):
            message = f"IMEX on {brief(losers)} is not connected to {peer_name}, where it runs."
            remedy = "Check that both have the same peers and version, and reach TCP port 50000."
            yield failed(message, remedy=remedy, hosts=[peer_name], pinned=False)
        else:
            message = f"The NVLink domain {name} lacks {peer_name}, whose IMEX does not answer."
            yield warned(message, hosts=losers, pinned=False)


@check(
    "net.topology",
    "The InfiniBand cabling matches `switches`. A difference is a warning",
    needs=Needs.CLUSTER,
    harm=Harm.SLOWS_JOBS,
)
def cabling(survey: Survey) -> Iterator[Result]:
    cluster = survey.cluster
    declared = topology.declared_tree(cluster)
    listed = {host for branch in declared if branch.kind == "Nodes" for host in branch.below}
    fabrics = {n for n, network in cluster.spec.networks.items() if network.kind == "infiniband"}
    candidates = [host for host in survey.hosts if host.name in listed]
    listings = _texts(survey, "net.ports", [host.name for host in candidates], fabric.PORTS)
    # A host may use InfiniBand with no address on it.
    hosts = [
        host.name
        for host in candidates
        if fabrics & host.addresses.keys() or fabric.active_ports(listings[host.name])
    ]
    if not hosts:
        return

    def ask(host: str, question: Run) -> Output:
        answer = survey.ask({host: question})[host]
        return Output(1, "", str(answer)) if isinstance(answer, Unknown) else answer

    listings = {host: listings[host] for host in hosts}
    scans = survey.evidence.keep("net.fabrics", fabric.Scans, lambda: fabric.scan(listings, ask))
    found = fabric.cabling(listings, scans)
    yield from judge_cabling(declared, found)
    placed = {host for branch in found.branches if branch.kind == "Nodes" for host in branch.below}
    if unseen := [host for host in hosts if host not in placed]:
        why = scans.problem or "no scan of the fabric shows an active port of it"
        yield not_judged(f"Not tested: {why}.", remedy="Install infiniband-diags.", hosts=unseen)


def judge_cabling(declared: list[Branch], found: fabric.Cabling) -> Iterator[Result]:
    cabled = topology.hosts_below(found.branches)
    placed = frozenset().union(*cabled.values())
    said = {name: hosts & placed for name, hosts in topology.hosts_below(declared).items()}
    leaves = [branch.name for branch in declared if branch.kind == "Nodes"]
    groups = [cabled[branch.name] for branch in found.branches if branch.kind == "Nodes"]
    wrong = dict.fromkeys(found.crossed, "It has a rail on other leaf switches than the rest.")
    wrong |= _misplaced({name: said[name] for name in leaves}, groups)
    # A host on the wrong leaf would show again at every level above.
    for name in () if wrong else said.keys() - leaves:
        if said[name] and said[name] not in cabled.values():
            message = f"No switch of the fabric joins just the hosts that are below {name}."
            wrong |= dict.fromkeys(said[name], message)
    by_message: dict[str, list[str]] = {}
    for host in sorted(wrong, key=natural):
        by_message.setdefault(wrong[host], []).append(host)
    for message, hosts in by_message.items():
        yield warned(message, remedy=f"Check the cables. {_REDISCOVER}", hosts=hosts)
    if right := sorted(placed - wrong.keys(), key=natural):
        yield passed("Its cables lead to the switch that the file names.", hosts=right)


def _misplaced(
    leaves: Mapping[str, frozenset[str]], groups: list[frozenset[str]]
) -> dict[str, str]:
    """A declared leaf stands for the group that has most of its hosts, and the reverse."""
    group_of = {host: number for number, group in enumerate(groups) for host in group}
    wrong: dict[str, str] = {}
    claims: dict[int, list[tuple[str, frozenset[str]]]] = {}
    for name, hosts in leaves.items():
        if hosts:
            number = Counter(group_of[host] for host in sorted(hosts)).most_common(1)[0][0]
            claims.setdefault(number, []).append((name, hosts & groups[number]))
            message = f"It is not on the same leaf switches as the rest of {name}."
            wrong |= dict.fromkeys(hosts - groups[number], message)
    for claimants in claims.values():
        owner, own = max(claimants, key=lambda claim: len(claim[1]))
        for name, hosts in claimants:
            message = f"It is on the leaf switches of {owner}, and the file has it under {name}."
            wrong |= dict.fromkeys(hosts - own, message)
    return wrong
