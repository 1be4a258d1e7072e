"""The search for bad hosts, on simulated networks."""

import random

import pytest

from hpcdeploy.checks.engine.search import Measurement, search
from hpcdeploy.checks.engine.teams import Inquiries, investigate, judge_inquiries
from hpcdeploy.checks.engine.verdicts import Wording, judge_pairs, rate_fault, rate_floor


def names(count):
    return [f"n{number}" for number in range(count)]


def words(floor):
    return Wording("GB/s", str, rate_fault("It", floor), "Mend the host.")


def find(hosts, value, floor, relative=False):
    """The failures, as (hosts, pinned), and the number of rounds."""
    rounds = []

    def measure(pairs):
        tested = [host for pair in pairs for host in pair]
        assert len(tested) == len(set(tested)), "the pairs of a round are disjoint"
        rounds.append(pairs)
        return [Measurement(pair, value(*pair)) for pair in pairs]

    trials = search(hosts, measure, floor, relative)
    results = list(judge_pairs(hosts, trials, floor(trials), words(floor(trials))))
    assert sorted(host for result in results for host in result.hosts) == sorted(hosts)
    return [
        (set(result.hosts), result.pinned) for result in results if result.status == "fail"
    ], len(rounds)


def blamed(failures):
    return {host for hosts, pinned in failures if pinned for host in hosts}


@pytest.mark.parametrize("count", [2, 3, 4, 5, 64, 1001])
def test_a_healthy_cluster_takes_two_rounds(count):
    assert find(names(count), lambda a, b: 9000, lambda _: 9000) == ([], min(count - 1, 2))


@pytest.mark.parametrize("seed", range(150))
def test_exactly_the_hosts_with_a_bad_port_are_blamed(seed):
    chance = random.Random(seed)
    hosts = names(chance.randint(3, 40))
    bad = set(chance.sample(hosts, chance.randint(0, min(len(hosts) // 2, 8))))
    ports = dict.fromkeys(hosts, 9000) | {
        name: chance.choice([0, 1500, 8996]) for name in sorted(bad)
    }
    failures, rounds = find(hosts, lambda a, b: min(ports[a], ports[b]), lambda _: 9000)
    assert {host for own, _ in failures for host in own} == blamed(failures) == bad
    assert rounds <= 12


@pytest.mark.parametrize("seed", range(100))
def test_slow_hosts_are_told_from_noise_without_a_declared_speed(seed):
    chance = random.Random(seed)
    hosts = names(chance.randint(3, 40))
    slow = set(chance.sample(hosts, chance.randint(0, min(len(hosts) // 2, 8))))

    def rate(a, b):
        return (2.5 if slow & {a, b} else 10) * chance.uniform(0.7, 1)

    assert blamed(find(hosts, rate, rate_floor(None), relative=True)[0]) == slow


def test_a_pair_that_fails_once_by_chance_blames_no_one():
    flukes = [("n2", "n3"), ("n1", "n2")]

    def value(*pair):
        return 1 if pair not in flukes else flukes.remove(pair) or 0.1

    assert find(names(8), value, rate_floor(None), relative=True)[0] == []
    assert flukes == []


@pytest.mark.parametrize("seed", range(40))
def test_a_bad_link_between_switches_is_one_split_whatever_the_hosts_are_named(seed):
    chance = random.Random(seed)
    hosts = names(chance.randint(8, 200))
    size = chance.randint(3, len(hosts) // 2 - 1)
    far = set(chance.sample(hosts, size) if seed % 2 else hosts[-size:])
    dead = chance.choice([host for host in hosts if host not in far])
    failures, _ = find(
        hosts,
        lambda a, b: 0 if dead in (a, b) else 9000 if (a in far) == (b in far) else 1500,
        lambda _: 9000,
    )
    assert failures == [(far, False), ({dead}, True)]


@pytest.mark.parametrize("count", [2, 5, 300])
def test_when_no_pair_passes_no_host_is_singled_out(count):
    failures, rounds = find(names(count), lambda a, b: 1500, lambda _: 9000)
    assert failures == [(set(names(count)), False)]
    assert rounds <= 7


def test_five_bad_hosts_among_4096_are_found_exactly_in_16_rounds():
    hosts = names(4096)
    bad = set(random.Random(1).sample(hosts, 5))
    failures, rounds = find(hosts, lambda a, b: 1500 if bad & {a, b} else 9000, lambda _: 9000)
    assert failures == [(bad, True)]
    assert rounds <= 16


def collective(hosts, value, lowest=0, lost=None):
    lost = {} if lost is None else lost

    def measure(teams):
        return [
            Measurement(team, value(set(team)), "it hangs")
            for team in teams
            if lost.keys().isdisjoint(team)
        ]

    found = Inquiries([investigate(tuple(hosts), measure, lost, lowest)], lost)
    return {
        result.status: result for result in judge_inquiries(found, lambda _: lowest or 0, words)
    }


def test_a_collective_that_hangs_is_pinned_on_its_host():
    results = collective(names(16), lambda team: 0 if "n5" in team else 10)
    assert (results["fail"].hosts, results["fail"].pinned, len(results["pass"].hosts)) == (
        ("n5",),
        True,
        15,
    )


def test_a_collective_that_is_slow_only_in_large_teams_is_bisected():
    results = collective(names(32), lambda team: 1 if len(team & set(names(16)[8:])) == 8 else 10)
    assert (results["fail"].hosts, results["fail"].pinned) == (tuple(names(16)[8:]), False)
    assert results["fail"].remedy == "Check the links between n[8-11] and n[12-15]."


def test_a_collective_that_is_slow_everywhere_needs_a_floor_to_show():
    assert collective(names(8), lambda team: 3).keys() == {"pass"}
    assert collective(names(8), lambda team: 3, lowest=100)["fail"].pinned is False


def test_a_host_that_gets_a_job_in_mid_search_is_skipped_and_not_blamed():
    lost = {}

    def value(team):
        lost["n3"] = "it got a job"
        return 10

    results = collective(names(8), value, lost=lost)
    assert results.keys() == {"pass", "skip"}
    assert results["skip"].hosts == ("n3",)
