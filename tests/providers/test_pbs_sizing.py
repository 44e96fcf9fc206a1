"""A PBS job asks for the extra nodes that it needs, and for no more than are there."""

import json
import random
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from campaign_providers.jobs import JobRequest
from campaign_providers.pbs.machine import HostCount
from campaign_providers.pbs.sizing import best_size, sizes_to_try
from tests.providers.bench import on

AURORA = 10_624


def hosts(count):
    return tuple(f"x{number}" for number in range(count))


def request(nodes, excluded=0, **fields):
    return JobRequest("j", ("true",), nodes, 60, Path("log"), Path(), exclude=hosts(excluded), **fields)


def machine(total, down=0):
    return HostCount(total, frozenset(hosts(down)))


@pytest.mark.parametrize(
    ("asked", "count", "size"),
    [
        (request(2048, 168, fewest_nodes=2000), machine(AURORA), 2048 + 33),  # spares take the bad luck
        (request(2048, 168), machine(AURORA), 2048 + 45),
        (request(2048, 168), machine(AURORA, down=168), 2048),
        (request(2048, 168), None, 2048 + 168),
        (request(2, 100), machine(AURORA), 3),
        (request(2, 100, likely_hosts=hosts(2)), machine(AURORA), 4),
        (request(2, 2), machine(8), 4),
        (request(3, 1), machine(4, down=1), 3),
        (request(3, 1), machine(4), 4),
        (request(3, 1, lost_hosts=hosts(1)), machine(4), 3),  # before PBS has marked it down
        (request(3, 1), machine(4, down=4), 3),  # just after a restart of the server
        (request(4, fewest_nodes=2), machine(4, down=1), 3),
        (request(4, fewest_nodes=1), machine(4, down=3), 1),
        (request(4, fewest_nodes=3), machine(4, down=2), 3),
        (request(4, fewest_nodes=2), machine(4, down=4), 4),  # maintenance: they will all be back
    ],
)
def test_sizes(asked, count, size):
    assert best_size(asked, count) == size


def test_few_jobs_that_get_their_nodes_at_random_are_short():
    size, draw = best_size(request(200, 40), machine(1000)), random.Random(0)
    short = sum(size - sum(n < size for n in draw.sample(range(1000), 40)) < 200 for _ in range(2000))
    assert size < 220
    assert short < 30


@settings(derandomize=True, deadline=None)
@given(*[st.integers(low, 60) for low in (1, 0, 0, 1, 0)])
def test_a_size_is_enough_and_can_start_if_any_can(fewest, spares, excluded, total, down):
    asked, count = request(fewest + spares, excluded, fewest_nodes=fewest), machine(total, min(down, total))
    sizes = list(sizes_to_try(asked, count))
    assert all(fewest <= size <= asked.nodes + excluded for size in sizes)
    assert sizes[-1] == asked.nodes
    assert sizes[0] <= count.in_service or count.in_service < fewest


@on("pbs")
def test_a_waiting_job_follows_the_hosts_down_and_up(bench):
    bench.cluster.down = ()
    job = bench.submit(after=bench.start_gated(), nodes=4, fewest_nodes=2)
    for down, size in ((1, 3), (2, 2), (0, 4)):
        bench.cluster.down = bench.cluster.server.switches.hosts[4 - down :]
        bench.client.exclude(job, bench.requests[job])
        assert bench.info(job).nodes == size
    bench.client.exclude(job, bench.requests[job])
    assert [call[0] for call in bench.cluster.server.calls].count("qalter") == 3


@on("pbs")
def test_a_large_machine_is_listed_once_and_then_only_checked(bench):
    bench.cluster.hosts = hosts(2000)
    held = {"nodes": 400, "exclude": hosts(20), "directives": ("-h",)}
    jobs = [bench.submit(**held) for _ in range(3)]
    assert 404 <= bench.info(jobs[-1]).nodes < 410

    bench.cluster.down = hosts(20)
    kept = bench.folder / "jobs/pbs-hosts.json"
    count = json.loads(kept.read_text())
    kept.write_text(json.dumps(count | {"checked": count["checked"] - 600}))
    bench.client.exclude(jobs[0], bench.requests[jobs[0]])
    assert bench.info(jobs[0]).nodes == 400
    assert [call[1] for call in bench.cluster.server.calls if call[0] == "pbsnodes"] == ["-a", "-l"]

    kept.write_text("{")
    assert bench.info(bench.submit(**held)).nodes == 400
