import json
import math
from collections import Counter

import pytest

from campaign.base.errors import BadInput
from campaign.cli.main import _run
from campaign.forecast.assumptions import Assumptions
from campaign.forecast.hosts import host_name, host_number
from campaign.forecast.replay import TraceReplay
from campaign.forecast.trace import NodeFault, Trace, read_trace

DAY = 86400
# Node 0 fails three times, and 1 and 2 together.
TRACE = Trace(
    "t",
    10,
    (
        NodeFault(0, 0),
        NodeFault(DAY, 0),
        NodeFault(2 * DAY, 1),
        NodeFault(2 * DAY + 9, 2),
        NodeFault(4 * DAY, 0),
    ),
)


def event(days, node="a", kind="fault_start"):
    return {"node_id": node, "event_time": days, "event_type": kind, "fault_type": {"Class": "GPU"}}


@pytest.mark.parametrize(
    "text",
    [
        "time,node\n0,a\n86400,b\n259200,a\n",
        "Faults in May\n\nHost ;note; Time\na;x;3d\n\nb;;1d\na;;0\na;again;0\n;;\n",
        'node\ttimestamp\n"a"\t2024-05-01\nb\t2024-05-02 00:00\n# a comment\na\t2024-05-04T00:00:00\n',
        "time,node\n2024-05-01T02:00+02:00,a\n2024-05-02T00:00Z,b\n2024-05-04T00:00Z,a",
        json.dumps([event(1), event(1.5, kind="fault_end"), event(2.0, "b"), event(4)]),
    ],
)
def test_each_form_gives_the_same_faults(tmp_path, text):
    (path := tmp_path / "trace").write_text(text)
    trace = read_trace(path, 20)
    assert trace.faults == (NodeFault(0, 0), NodeFault(DAY, 1), NodeFault(3 * DAY, 0))
    assert trace.node_mtbf == 20 * 1.5 * DAY


@pytest.mark.parametrize(
    ("text", "nodes", "cause"),
    [
        ("", 9, "no header"),
        ("when,node\n0,a\n1d,b", 9, "no header"),
        ("time,node\n0,a", 9, "at least two"),
        ("time,node\n3.5,a\n348.9,b", 9, "a bare number is seconds"),
        ("time,node\n0,a\n1d", 9, ":3: a fault needs both"),
        ("time,node\n0,a\n01/02/2024,b", 9, ":3: '01/02/2024' is not a time"),
        ("time,node\n0,a\nnan,b", 9, ":3: 'nan' is not a time"),
        ("time,node\n0,a\n#VALUE!,b", 9, ":3: .#VALUE!. is not a time"),
        ("time,node\n0,a\n2024-05-01,b", 9, ":3: .* but the first"),
        ("time,node\n0,a\n1d,b", None, "--trace-nodes"),
        ("time,node\n0,a\n1d,b", 1, "names 2 nodes"),
        ("[{", 9, "not JSON"),
        ('{"faults": 3}', 9, "a list of events"),
        (json.dumps([event(0), event(math.nan)]), 9, "event 2 needs"),
        (json.dumps([event(0), event("1")]), 9, "event 2 needs"),
        (json.dumps([event(0, kind="start")]), 9, "event 1 needs"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, nodes, cause):
    (path := tmp_path / "trace").write_text(text)
    with pytest.raises(BadInput, match=cause):
        read_trace(path, nodes)


def replayed(active, loops, seed="0"):
    replay, failures, end = TraceReplay(Assumptions(), TRACE, DAY, seed), [], loops * TRACE.period
    while replay.clock < end:
        failure = replay.peek(active, ())
        if failure.after <= min(DAY, end - replay.clock):
            failures.append(failure.hosts)
        replay.advance(min(failure.after, DAY))
    return failures


@pytest.mark.parametrize("seed", "012")
def test_scaling_keeps_the_rate_the_bursts_and_the_repeat_offenders(seed):
    failures = replayed([host_name(number) for number in range(70)], loops=2, seed=seed)
    counts = Counter(host for hosts in failures for host in hosts)
    assert Counter(counts.values()) == {6: 7, 2: 14}
    bursts = [hosts for hosts in failures if len(hosts) > 1]
    assert len(bursts) == 14
    assert all(host_number(one) // 10 == host_number(other) // 10 for one, other in bursts)


def test_a_host_that_no_longer_trains_takes_its_faults_with_it():
    hosts = [host_name(number) for number in range(10)]
    hosts.remove(Counter(replayed(hosts, loops=1)).most_common(1)[0][0][0])
    assert [len(lost) for lost in replayed(hosts, loops=1)] == [2]


def test_a_job_smaller_than_the_trace_gets_its_share():
    faults = sum(len(lost) for seed in range(300) for lost in replayed(["n0", "n1"], 1, str(seed)))
    assert faults == pytest.approx(300 * 5 * 2 / 10, rel=0.2)


def test_the_command_replays_it(forecast, tmp_path):
    (path := tmp_path / "faults.csv").write_text("time,node\n" + "".join(f"{n}d,x{n}\n" for n in range(50)))
    flags = ["--nodes", "1000", "--trace", str(path), "--trace-nodes", "100"]
    report = forecast(*flags, "--work", "5d", "--json")
    assert report["mtbf_s"] == pytest.approx(DAY / 10)
    assert report["failures"] == pytest.approx(50, rel=0.2)
    assert "faults.csv has 50 faults" in report["assumptions"][0]
    assert _run(["forecast", *flags, "--node-mtbf", "1y"])[0] == 2
