"""Makes the choice of an input with `best`, for whoever is about to queue the first job of its stage.

A choice is one numbered plan. So of all who choose at once exactly one succeeds, a kill leaves it whole or
not made, and no update slips in between. It holds for that generation of the stage.
"""

import contextlib
import logging
from collections.abc import Iterator

from campaign.artifacts.manifest import read_manifest
from campaign.base import clock
from campaign.base.errors import CampaignError
from campaign.base.storage import may_pass
from campaign.chain.notify import announce
from campaign.journal.events import StageFailure
from campaign.journal.kept_metrics import last_kept_values
from campaign.journal.scores import Values, committed_values, full_path, numbers_of
from campaign.journal.stage_version import StageVersion, read_choice
from campaign.journal.state import State
from campaign.policy.choice import best_of, read_value
from campaign.spec.problems import listing, spelled
from campaign.spec.stage import Best, BestCandidate, BestChoice, Input

log = logging.getLogger(__name__)


class CannotChoose(CampaignError):
    """No variant can be taken until a person has mended something."""


def settle_choices(state: State, name: str, job: str | None) -> bool:
    """Choose what the stage has yet to, or fail it. Returns whether it is ready, with every input known."""
    while True:
        plans = state.plans
        if state.status(name).state != "ready":
            return False
        version = plans.stages[name]
        pending = {key: each for key, each in version.stage.inputs.items() if each.best and not each.choice}
        if not pending:
            return True
        try:
            choices = {
                key: _earlier_choice(state, version, key) or _choose(state, source, job)
                for key, source in pending.items()
            }
        except CannotChoose as error:
            state.refresh()
            if state.plans.revision == plans.revision and state.status(name).state == "ready":
                announce(state, version, StageFailure(reason=str(error), job=job))
            continue
        if state.write_choices(version, choices, plans.revision):
            for key, choice in choices.items():
                log.info("%s takes %s from %s.", name, key, choice.winner)
        elif state.plans.revision == plans.revision:
            return False  # the plan that took the number cannot be read yet, so a later round tries again


def passed_over(state: State) -> set[str]:
    """The unfinished variants that a choice has done without, so that they need no person any more.

    None are, while another stage waits for one of them.
    """
    stages = state.plans.stages
    pending = [
        name
        for version in stages.values()
        for choice in version.stage.choices.values()
        for each in choice.candidates
        if each.value is None
        for name in (each.stage, _scorer(choice.scorer, each.stage))
    ]
    found = set()
    while pending:
        if (name := pending.pop()) in stages and name not in found and state.is_dropped(name):
            found.add(name)
            pending += stages[name].stage.parents
    for name, version in stages.items() if found else ():  # and the variants that read those
        if version.stage.variant and version.stage.parents & found and state.is_dropped(name):
            found.add(name)
    others = (each.stage for name, each in stages.items() if found and name not in found)
    is_needed = any(
        not stage.sweep and stage.parents & found and state.status(stage.name).state == "blocked"
        for stage in others
    )
    return set() if is_needed else found


def late_variants(state: State, choice: BestChoice) -> list[str]:
    """Those whose present value came only after the choice."""
    stages, seen = state.plans.stages, {each.stage: each.generation for each in choice.candidates}
    sweep = stages.get(choice.winner.partition("@")[0])
    return [
        name
        for name in (sweep.stage.variants if sweep else ())
        if state.status(scorer := _scorer(choice.scorer, name)).state == state.status(name).state == "done"
        and stages[scorer].generation != seen.get(name)
    ]


def _earlier_choice(state: State, version: StageVersion, key: str) -> BestChoice | None:
    """The one that its checkpoints were trained with, if its plan is lost; or another variant's or run's."""
    stage, stages = version.stage, state.plans.stages
    if (step := max(state.history.generation(version).checkpoints, default=None)) is not None:
        manifest = read_manifest(state.run.checkpoint_manifest(stage.name, version.generation, step))
        stored = (manifest or {}).get("provenance", {}).get("choices", {}).get(key)
        choice = read_choice(stored) if stored else None
        if choice and {choice.winner, choice.scorer} <= stages.keys():
            return choice
        raise CannotChoose(
            f"The variant that its checkpoints came from is not known any more; --rerun {stage.name} chooses "
            "again, and starts from step 0."
        )
    for name, other in stages.items():
        source = other.stage.inputs.get(key)
        is_sibling = name.partition("@")[0] == stage.name.partition("@")[0]
        if is_sibling and source and source.choice and source.undecided() == stage.inputs[key]:
            return source.choice
    return None


def _choose(state: State, source: Input, job: str | None) -> BestChoice:
    assert source.best
    best, sweep = source.best, source.stage or ""
    found = _candidates(state, sweep, best)
    winner = best_of(found, best.goal)
    if winner is None:
        reasons = listing(dict.fromkeys(each.reason for each in found))
        raise CannotChoose(f"No variant of {sweep} has a value of {best.reference}: {reasons}.")
    return BestChoice(
        winner=winner.stage,
        scorer=_scorer(best.stage, winner.stage),
        metric=best.reference,
        goal=best.goal,
        candidates=tuple(found),
        job=job,
        time=clock.now(),
    )


def _scorer(scoring: str, variant: str) -> str:
    """The variant of the sweep `scoring` that has the same values."""
    return f"{scoring.partition('@')[0]}@{variant.partition('@')[2]}"


def _candidates(state: State, sweep: str, best: Best) -> list[BestCandidate]:
    """Every variant as it stands now, in the order of the matrix."""
    stages, found = state.plans.stages, []
    scorers = {name: _scorer(best.stage, name) for name in stages[sweep].stage.variants}
    values = _values(state, [each for each in scorers.values() if state.status(each).state == "done"], best)
    for name, scorer in scorers.items():
        if unfinished := next((each for each in (name, scorer) if state.status(each).state != "done"), None):
            word = {"failed": "has failed", "stopped": "was stopped"}.get(state.status(unfinished).state)
            value, reason = None, f"{unfinished} {word or 'has not finished'}"
        else:
            value, reason = read_value(best.metric, values[scorer])
        settings = stages[name].stage.settings if name in stages else {}
        generation = None if unfinished else stages[scorer].generation
        found.append(
            BestCandidate(stage=name, settings=settings, value=value, reason=reason, generation=generation)
        )
    return found


def _values(state: State, scorers: list[str], best: Best) -> dict[str, Values]:
    """By scorer, what the metric is looked for in.

    If any has it in a metrics output, only the outputs count. What a stage has logged under that name may be
    another thing, such as its accuracy on the training data.
    """
    stages, found, is_in_outputs = state.plans.stages, {}, False
    for name in scorers:
        with _reading(name):
            outputs = committed_values(state, stages[name])
        named = _named(best, outputs)
        found[name] = named or numbers_of(outputs)
        is_in_outputs |= bool(named)
    for name in () if is_in_outputs else scorers:
        with _reading(name):
            found[name] = last_kept_values(state.run, stages[name], state.history) | found[name]
    return found


def _named(best: Best, outputs: dict[str, Values]) -> Values:
    """The metric with its value, if an output has it. It may start with the output's name."""
    found = {
        full_path(key, path): values[path]
        for key, values in outputs.items()
        if (path := spelled(best.metric, values))
    }
    if len(found) > 1:
        choices = " or ".join(f"{best.stage}.{path}" for path in found)
        raise CannotChoose(f"Several outputs of {best.stage} have {best.metric}; write {choices}.")
    if not found:
        output, _, rest = best.metric.partition(".")
        values = outputs.get(output, {})
        path = spelled(rest, values)
        # An output that is named like the metric only stands for it if it holds no more than a number.
        if path or (path is not None and isinstance(values[path], float)):
            return {best.metric: values[path]}
    return {best.metric: next(iter(found.values()))} if found else {}


@contextlib.contextmanager
def _reading(scorer: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RecursionError) as error:
        if may_pass(error):
            raise
        raise CannotChoose(
            f"The metrics of {scorer} cannot be read, and it may be the best: {error}."
        ) from None
