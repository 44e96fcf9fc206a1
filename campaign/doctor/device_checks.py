"""Checks of what needs torch: the devices, a matrix product, a collective and our checkpointer."""

import os
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from typing import get_args

from campaign.base.text import format_rate
from campaign.doctor.checks import Check, CheckResult, Examination
from campaign.doctor.reports import RankReport, TorchPart

Ranks = Sequence[RankReport]
Judge = Callable[[Check, Examination, Ranks], CheckResult]

_PARTS = get_args(TorchPart)
_NETWORK_STEP = "check the backend's variables (CCL_*, NCCL_*, FI_*, GLOO_SOCKET_IFNAME) in the site's `env`"
_NEXT_STEPS: dict[TorchPart, str] = {
    "setup": f"see that the stage's Python imports torch on a compute node; then {_NETWORK_STEP}",
    "product": "check the devices' driver and the site's `modules`",
    "all-reduce": _NETWORK_STEP,
    "checkpointer": "check GLOO_SOCKET_IFNAME in the site's `env`, and the file system",
}


def device_checks(seen: Examination) -> list[CheckResult]:
    """Each is judged once all ranks are past its part. Else the first of that part takes the blame."""
    checks: list[tuple[str, TorchPart, Judge]] = [
        ("torch starts, and the ranks form a group", "setup", _group),
        ("a matrix product is right", "product", _product),
        ("each rank has an accelerator", "product", _devices),
        ("an all-reduce is right", "all-reduce", _all_reduce),
        ("an all-reduce crosses nodes", "all-reduce", _bandwidth),
        ("an all-reduce uses the fast network", "all-reduce", _network),
        ("our checkpointer saves and loads", "checkpointer", _checkpointer),
    ]
    ranks = seen.ranks("kill")
    if ranks and not any(rank["environment"]["torch"] for rank in ranks):
        why = f"{ranks[0]['environment']['python']} has no torch"
        return [Check(name).impossible(why) for name, _, _ in checks]
    if not any("reached" in rank for rank in ranks):
        return [Check(name).blocked() for name, _, _ in checks]
    reached = min(_PARTS.index(rank.get("reached", "import")) for rank in ranks)
    results: list[CheckResult] = []
    has_blamed = False
    for name, part, judge in checks:
        if reached > _PARTS.index(part):
            results.append(judge(Check(name), seen, ranks))
        elif has_blamed:
            results.append(Check(name).blocked("torch did not get that far"))
        else:
            reason, lines = seen.why_it_ended(ranks)
            results.append(Check(name).failed(reason, _NEXT_STEPS[part], lines))
            has_blamed = True
    return results


def _group(check: Check, seen: Examination, ranks: Ranks) -> CheckResult:
    return check.ok(f"torch {ranks[0]['torch']}, {ranks[0]['backend'] or 'no backend'}")


def _product(check: Check, seen: Examination, ranks: Ranks) -> CheckResult:
    if wrong := next((rank for rank in ranks if rank["wrong_on"]), None):
        return check.failed(
            f"it was wrong on {wrong['wrong_on']} of {wrong['host']}",
            "report that node to the site, and give your stages `pair_test: true`",
        )
    slowest = min(ranks, key=lambda rank: rank["flops"])
    return check.ok(f"at least {format_rate(slowest['flops'], 'FLOP')} on {slowest['device']}")


def _devices(check: Check, seen: Examination, ranks: Ranks) -> CheckResult:
    site = seen.stage.site
    wanted = {**os.environ, **site.env, **seen.stage.env}.get("CAMPAIGN_DEVICE", "").lower()
    on_cpu = [rank for rank in ranks if rank["device"] == "cpu"]
    if len(on_cpu) == len(ranks) and (wanted == "cpu" or not site.devices_per_node):
        why = "CAMPAIGN_DEVICE is cpu" if wanted == "cpu" else "torch finds none, and the site lists none"
        return check.impossible(why)
    if on_cpu:
        return check.failed(
            f"torch {on_cpu[0]['torch']} finds none for rank {on_cpu[0]['rank']} on {on_cpu[0]['host']}",
            "use a torch that is built for the site's devices, and ask for them in its `directives`",
        )
    users = Counter((rank["host"], rank.get("device_identity")) for rank in ranks)
    (host, _), sharing = users.most_common(1)[0]
    if sharing > 1 and seen.stage.ranks_per_node <= (site.devices_per_node or seen.stage.ranks_per_node):
        count = next(rank["device_count"] for rank in ranks if rank["host"] == host)
        return check.failed(
            f"{sharing} ranks on {host} share one device, as each sees only {count}",
            "lower `ranks_per_node`, or check how the site's `directives` and `launcher_args` bind devices",
        )
    return check.ok(f"{ranks[0]['device_name']}; a rank sees {ranks[0]['device_count']}")


def _measured(ranks: Ranks) -> float:
    return statistics.median(rank["bandwidth"] for rank in ranks)


def _all_reduce(check: Check, seen: Examination, ranks: Ranks) -> CheckResult:
    if len(ranks) == 1:
        return check.impossible("there is one rank; pass --nodes 2")
    return check.ok(f"{len(ranks)} ranks, {ranks[0]['backend']}, {format_rate(_measured(ranks), 'B')}")


def _without_a_network(seen: Examination, ranks: Ranks) -> str | None:
    if seen.stage.site.launcher_plugin.virtual_nodes:
        return "this site's nodes are all one machine"
    return "there is one node; pass --nodes 2" if len({rank["host"] for rank in ranks}) == 1 else None


def _bandwidth(check: Check, seen: Examination, ranks: Ranks) -> CheckResult:
    if why := _without_a_network(seen, ranks):
        return check.impossible(why)
    figure = f"{len({rank['host'] for rank in ranks})} nodes, {format_rate(_measured(ranks), 'B')}"
    if _measured(ranks) < seen.min_bandwidth:
        least = format_rate(seen.min_bandwidth, "B")
        return check.failed(f"it is slower than {least}", _NETWORK_STEP, figure=figure)
    return check.ok(figure)


def _network(check: Check, seen: Examination, ranks: Ranks) -> CheckResult:
    """NCCL and RCCL fall back to TCP without a word when they lack the network's plugin."""
    first = ranks[0]
    if why := _without_a_network(seen, ranks):
        return check.impossible(why)
    if first["backend"] == "gloo":
        return check.impossible("gloo always uses TCP")
    if not first["rdma"]:
        return check.impossible("the nodes show no InfiniBand, RoCE or Slingshot device")
    if first["tcp_bytes"] is None:
        return check.impossible("this system does not tell what TCP has carried")
    # However it is done, an all-reduce takes at least its payload out of each node.
    share = sum(rank["tcp_bytes"] or 0 for rank in ranks if rank["host"] == first["host"]) / first["payload"]
    if share > 0.5:
        return check.failed(
            f"{first['backend']} sent it over TCP, though the nodes have {', '.join(first['rdma'])}",
            "add the network's plugin for NCCL or RCCL to the site's `modules` or `env`",
        )
    return check.ok(f"TCP carried {share:.1%} of it")


def _checkpointer(check: Check, seen: Examination, ranks: Ranks) -> CheckResult:
    if missing := ranks[0].get("no_checkpointer"):
        return check.impossible(f"the stage's Python cannot import it ({missing})")
    again = seen.ranks("hang")
    if not any("reached" in rank for rank in again):
        return check.blocked()
    if all(rank.get("checkpointer_loaded") for rank in again):
        return check.ok(f"a save took {ranks[0]['checkpointer_seconds']:.1f} s")
    reason, lines = seen.why_it_ended(again)
    if any(rank.get("checkpointer_loaded") is False for rank in again):
        reason, lines = "it did not load what it had saved", []
    return check.failed(reason, _NEXT_STEPS["checkpointer"], lines)
