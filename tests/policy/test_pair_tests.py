"""The choice of pairs and the verdict on them, against simulated nodes."""

import random
from dataclasses import replace

import pytest

from campaign.policy.pair_tests import PairResult, judge_pairs, next_pairs

FAULTS = ("dead", "wrong", "slow link", "slow device")


def names(count):
    return [f"n{number}" for number in range(count)]


def result(pair, faults, chance, launch_fails=False):
    found = {faults.get(host) for host in pair}
    if launch_fails or "dead" in found:
        return PairResult(pair, "it crashed", shares_failure=launch_fails)
    return PairResult(
        pair,
        bandwidth=chance.uniform(0.8, 1.2) * (1e9 if "slow link" in found else 1e10),
        flops={
            host: chance.uniform(0.8, 1.2) * (1e12 if faults.get(host) == "slow device" else 1e13)
            for host in pair
        },
        wrong={host: "cuda:0" for host in pair if faults.get(host) == "wrong"},
    )


def play(hosts, faults, seed=0, disturb=lambda number, results: results):
    chance, rounds = random.Random(seed), []
    while pairs := next_pairs(hosts, rounds):
        members = [host for pair in pairs for host in pair]
        assert len(members) == len(set(members)), "no node is in two tests at once"
        assert len(rounds) < 4
        rounds.append(disturb(len(rounds), [result(pair, faults, chance) for pair in pairs]))
    return judge_pairs(hosts, rounds), rounds


def blamed(verdict):
    return {*verdict.broken, *verdict.slow}


@pytest.mark.parametrize("count", [2, 4, 5, 9, 2001])
def test_healthy_nodes_all_take_part_in_a_single_round(count):
    verdict, (pairs,) = play(names(count), {})
    assert [host for each in pairs for host in each.hosts] == names(count)
    assert (blamed(verdict), verdict.doubted) == (set(), {})


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("count", [3, 4, 5, 6, 7, 16, 2000])
def test_one_bad_node_is_found_wherever_it_is(count, fault):
    for host in dict.fromkeys([*names(count)[:4], *names(count)[-3:]]):
        verdict, rounds = play(names(count), {host: fault})
        expected = ([], [host]) if fault.startswith("slow") else ([host], [])
        assert (list(verdict.broken), list(verdict.slow), verdict.doubted) == (*expected, {})
        assert count in (3, 5) or len(rounds) == 2


@pytest.mark.parametrize("seed", range(300))
def test_a_healthy_node_is_never_blamed_for_one_noisy_result(seed):
    chance = random.Random(seed)
    hosts = names(chance.choice([2, 3, 4, 5, 6, 7, 8, 13, 40]))
    count = min(len(hosts), chance.choice([0, 1, 1, 2, 3, 12]))
    faults = {host: chance.choice(FAULTS) for host in chance.sample(hosts, count)}
    noisy_round = chance.randrange(3)

    def disturb(number, results):
        if number == noisy_round:
            place = chance.randrange(len(results))
            pair = results[place].hosts
            lucky = PairResult(pair, bandwidth=1e11, flops=dict.fromkeys(pair, 1e14))
            results[place] = chance.choice([result(pair, {pair[0]: chance.choice(FAULTS)}, chance), lucky])
        return results

    verdict, _ = play(hosts, faults, seed, disturb)
    assert blamed(verdict) <= faults.keys()
    assert not any(faults[host].startswith("slow") for host in verdict.broken)


@pytest.mark.parametrize("fault", ["dead", "slow link"])
def test_one_bad_node_of_four_is_found_though_the_good_links_vary_tenfold(fault):
    chance = random.Random(0)

    def disturb(_, results):
        return [
            replace(each, bandwidth=each.bandwidth * 10 ** chance.uniform(1, 2))
            if (each.bandwidth or 0) > 2e9
            else each
            for each in results
        ]

    for seed in range(500):
        host = chance.choice(names(4))
        assert blamed(play(names(4), {host: fault}, seed, disturb)[0]) == {host}


@pytest.mark.parametrize("seed", range(50))
def test_a_few_bad_nodes_among_many_are_all_found_even_side_by_side(seed):
    chance, hosts = random.Random(seed), names(41)
    faults = {host: chance.choice(FAULTS) for host in chance.sample(hosts[-7:], 4)}
    assert blamed(play(hosts, faults, seed)[0]) == faults.keys()


@pytest.mark.parametrize("fault", ["dead", "wrong"])
def test_a_set_up_that_fails_everywhere_blames_nobody_and_takes_one_round(fault):
    verdict, rounds = play(names(8), dict.fromkeys(names(8), fault))
    assert (blamed(verdict), list(verdict.doubted), len(rounds)) == (set(), names(8), 1)


@pytest.mark.parametrize("fault", FAULTS)
def test_many_nodes_that_are_bad_together_are_only_doubted(fault):
    verdict, _ = play(names(100), dict.fromkeys(names(12), fault))
    assert (blamed(verdict), list(verdict.doubted)) == (set(), names(12))


@pytest.mark.parametrize("count", [3, 4, 20])
def test_an_outage_that_begins_during_the_tests_blames_nobody(count):
    def disturb(number, results):
        failing = results if number else results[1:2]
        return [PairResult(each.hosts, "it hung") if each in failing else each for each in results]

    assert blamed(play(names(count), {}, disturb=disturb)[0]) == set()


def test_pairs_that_fail_with_their_whole_launch_are_not_blamed_for_it():
    def disturb(number, results):
        return [result(each.hosts, {}, None, True) if "n0" in each.hosts else each for each in results]

    verdict, _ = play(names(8), {}, disturb=disturb)
    assert (blamed(verdict), list(verdict.doubted)) == (set(), ["n0"])


def test_of_two_nodes_only_a_product_can_single_one_out():
    assert blamed(play(names(2), {"n1": "dead"})[0]) == set()
    assert blamed(play(names(2), {"n1": "wrong"})[0]) == {"n1"}


def test_a_product_that_is_wrong_once_is_noted_and_excludes_nobody():
    def disturb(number, results):
        return (
            results if number else [result(results[0].hosts, {"n1": "wrong"}, random.Random(0)), results[1]]
        )

    verdict, _ = play(names(4), {}, disturb=disturb)
    assert (blamed(verdict), list(verdict.wrong_once)) == (set(), ["n1"])
