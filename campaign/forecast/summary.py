"""Simulates each stage and the other job shapes, and sums the results up as the forecast's JSON."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from campaign.base.disk import Record
from campaign.base.durations import format_duration
from campaign.base.errors import BadInput
from campaign.forecast.abilities import KINDS, Abilities, abilities_of, of_kind
from campaign.forecast.assumption_text import describe_machine, describe_trainer
from campaign.forecast.assumptions import Assumptions
from campaign.forecast.request import MOST_NODES, Measured, largest_stage
from campaign.forecast.shapes import advised_spares, other_shapes
from campaign.forecast.simulation import Scenario, Totals, simulate
from campaign.policy.interval import interval_for
from campaign.spec.queues import choose_queue
from campaign.spec.stage import Stage

WALLTIMES_OF_WORK = 30  # unless told: a campaign file does not say how long a stage trains
MOST_RUNS = 100
# The policy's cost for one attempt grows with the nodes, so a larger job is given fewer attempts.
EFFORT, EFFORT_OF_AN_ATTEMPT, FEWEST_ATTEMPTS = 6_000_000, 1500, 30


@dataclass(frozen=True)
class ForecastRequest:
    """What is to be simulated."""

    stages: Sequence[Stage]
    given: Assumptions
    work: Mapping[str, float] = field(default_factory=dict)  # by stage
    seed: int = 0
    typed: Mapping[str, float] = field(default_factory=dict)  # costs from flags, which overrule measured ones
    measured: Mapping[str, Measured] = field(default_factory=dict)  # by stage
    trainer: str | None = None  # a key of `KINDS`, for the largest stage
    folder: Path = Path()  # of the stages' scripts


def make_forecast(request: ForecastRequest) -> Record:
    """The top level describes the largest stage, which is also tried in other shapes and kinds."""
    largest = largest_stage(request.stages)
    if largest.nodes + largest.spares > MOST_NODES:
        raise BadInput(f"a forecast covers up to {MOST_NODES:,} nodes")
    stages = {
        stage.name: _stage(request, stage, 1 if stage is largest else 1 / len(request.stages))
        for stage in request.stages
    }
    top, others = stages[largest.name], other_shapes(largest, request.given.node_mtbf)
    scenario = _scenario(request, largest)
    shapes = [_result(replace(scenario, stage=shape), request.seed, 1)[0] for shape in others]
    return {
        "simulation": True,
        "seed": request.seed,
        "site": largest.site.name,
        "stage": largest.name,
        **top,
        "shapes": [{key: top[key] for key in shapes[0]}, *shapes] if shapes else [],
        "trainers": {kind: _goodput_as(kind, scenario, top, request.seed) for kind in KINDS},
        "stages": stages,
        "assumptions": [*describe_machine(scenario), *_assumed_of_stages(request)],
    }


def _scenario(request: ForecastRequest, stage: Stage) -> Scenario:
    """The policy's prior is the assumed rate."""
    site = stage.site.model_copy(update={"node_mtbf": request.given.node_mtbf})
    costs: dict[str, Any] = {**_measured_costs(request, stage), **request.typed}
    return Scenario(
        stage.model_copy(update={"site": site}),
        request.work.get(stage.name, WALLTIMES_OF_WORK * stage.walltime),
        replace(request.given, trainer=_abilities(request, stage), **costs),
    )


def _measured_costs(request: ForecastRequest, stage: Stage) -> dict[str, float]:
    costs = request.measured[stage.name].costs if stage.name in request.measured else {}
    return {name: cost for name, cost in costs.items() if name not in request.typed}


def _abilities(request: ForecastRequest, stage: Stage) -> Abilities:
    if request.trainer and stage is largest_stage(request.stages):
        return of_kind(request.trainer, "as --trainer says")
    if not stage.command and not stage.function:
        return of_kind(
            "replicas" if stage.nodes > 1 else "ordered", "assumed, unless --trainer says otherwise"
        )
    run = request.measured.get(stage.name)
    still_holds = run and _saving_settings(run.stage) == _saving_settings(stage)
    return abilities_of(stage, request.folder, run.can if run and still_holds else None)


def _saving_settings(stage: Stage) -> tuple[object, ...]:
    """What decides which orders a trainer takes. A recipe's replicas follow from its size."""
    how = stage.checkpoints.model_dump(exclude={"path", "every", "keep", "keep_every"})
    return stage.adapter, how, stage.recipe and (stage.nodes, stage.ranks_per_node)


def _goodput_as(kind: str, scenario: Scenario, own_result: Record, seed: int) -> float:
    if kind == scenario.given.trainer.kind:
        return float(own_result["goodput"])
    other = replace(scenario, given=replace(scenario.given, trainer=KINDS[kind]))
    return _result(other, seed, 1)[1].goodput


def _assumed_of_stages(request: ForecastRequest) -> Iterator[str]:
    if any(stage.name not in request.work for stage in request.stages):
        yield f"A stage needs {WALLTIMES_OF_WORK} walltimes of training, unless --work says otherwise."
    names_by_sentence: dict[str, list[str]] = {}
    for stage in request.stages:
        run = request.measured.get(stage.name)
        for sentence in describe_trainer(_scenario(request, stage), _measured_costs(request, stage), run):
            names_by_sentence.setdefault(sentence, []).append(stage.name)
    for sentence, names in names_by_sentence.items():
        yield f"{', '.join(names)}: {sentence}" if len(names) < len(request.stages) else sentence


def _stage(request: ForecastRequest, stage: Stage, effort: float) -> Record:
    scenario = _scenario(request, stage)
    given = scenario.given
    mtbf = given.node_mtbf / stage.nodes
    result, totals = _result(scenario, request.seed, effort)
    record = {
        "nodes": stage.nodes,
        "work_s": scenario.work,
        "mtbf_s": mtbf,
        "interval_s": interval_for(stage, mtbf, given.save),
        "trainer": {
            "kind": given.trainer.kind,
            "source": given.trainer.source,
            "interval_s": scenario.interval(mtbf),
        },
        "measured": _measured_costs(request, stage),
        "spares": advised_spares(stage.nodes, given.node_mtbf, stage.walltime),
        **result,
        "lost": {name: seconds / totals.allocated for name, seconds in totals.losses.items()},
        "failures": _for_one_run(totals.failures, totals),
        "excluded": _for_one_run(totals.excluded, totals),
        "sample": {"runs": totals.runs, "attempts": totals.attempts, "failures": totals.failures},
    }
    return record | {"warnings": list(_warnings(stage, record, totals))}


def _result(scenario: Scenario, seed: int, effort: float) -> tuple[Record, Totals]:
    stage = scenario.stage
    nodes = stage.nodes + stage.spares
    attempts = max(FEWEST_ATTEMPTS, int(effort * EFFORT / (nodes + EFFORT_OF_AN_ATTEMPT)))
    totals = simulate(scenario, seed, attempts, MOST_RUNS)
    return {
        "job": {"spares": stage.spares, "walltime_s": stage.walltime, "queue": choose_queue(stage)[0]},
        "goodput": totals.goodput,
        "jobs": max(1, round(totals.jobs / totals.runs)) if totals.runs else None,
        "elapsed_s": _for_one_run(totals.allocated + totals.waiting, totals),
        "node_hours": _for_one_run(totals.allocated * nodes / 3600, totals),
        "stops": _for_one_run(totals.stops, totals),
    }, totals


def _for_one_run(total: float, totals: Totals) -> float | None:
    """None if the stage gets nowhere."""
    return total / totals.runs if totals.runs else None


def _warnings(stage: Stage, record: Record, totals: Totals) -> Iterator[str]:
    if not totals.runs:
        yield f"It never saves a checkpoint, and is stopped: {totals.stop_reason}"
    elif record["stops"] >= 0.05:
        yield f"Expect the policy to stop it {record['stops']:.2g} times, such as: {totals.stop_reason}"
    if stage.spares < record["spares"] and not stage.min_nodes:
        yield (
            f"It has {stage.spares} of the {record['spares']} advised spares, and a bad node beyond those "
            f"ends a job of up to {format_duration(stage.walltime)} early; `min_nodes` lets it go on."
        )
    queues = stage.site.queues.values()
    sizes = [queue.max_nodes or max((tier.max_nodes for tier in queue.tiers), default=0) for queue in queues]
    if sizes and all(sizes) and not stage.exclude_for:
        room = max(sizes) - (stage.min_nodes or stage.nodes)
        if (record["excluded"] or 0) > max(1, room):
            yield (
                f"About {record['excluded']:.0f} hosts get excluded, and the largest job that the site "
                f"allows leaves room for {room}; set `exclude_for`, so that repaired hosts come back."
            )
