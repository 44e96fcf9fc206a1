"""Turns a stage that has a matrix, or reads one, into its variants and the sweep that stands for them.

A variant is an ordinary stage named `STAGE@LABEL`. The sweep keeps the name `STAGE`, and never runs.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from campaign.spec.build import Draft
from campaign.spec.matrix import MOST_VARIANTS, too_many, variant_name
from campaign.spec.problems import advice, listing
from campaign.spec.stage import Checkpoints, Input, Output, Stage

Variant = dict[str, dict[str, str]]  # as `Stage.variant`


def expand(
    linked: Sequence[tuple[Draft, Stage]], known: Mapping[str, Stage], folder: Path
) -> dict[str, Stage]:
    """The variants and then their sweep, or just the stage. Raises ValueError with the user's message.

    `linked` has the stage once for each combination of its own matrix. `known` has its parents, expanded.
    """
    first, saves = linked[0][1], _shared_saves(linked, folder)
    variants: dict[str, Stage] = {}
    for draft, stage in linked:
        _check_parents(stage, known)
        own = {stage.name: draft.settings} if draft.settings else {}
        for variant, inputs in _readings(stage, own, known):
            if not variant:
                return {stage.name: stage}
            name = variant_name(stage.name, variant)
            if name.lower() in variants:
                raise ValueError(f"two variants would be named {name}, in any case; change a value")
            fields = {"name": name, "variant": variant, "inputs": inputs}
            own_saves = {"checkpoints": stage.checkpoints.model_copy(update={"path": None})} if saves else {}
            variants[name.lower()] = stage.model_copy(update=fields | own_saves)
            if len(variants) > MOST_VARIANTS:
                raise ValueError(f"with the matrices that it reads, it has over {MOST_VARIANTS} variants")
    types = {key: output.type for key, output in first.outputs.items()}
    if any({key: out.type for key, out in stage.outputs.items()} != types for _, stage in linked):
        raise ValueError("its variants must all have the same outputs")
    sweep = Stage(
        name=first.name,
        site=first.site,
        sweep=True,
        after=tuple(stage.name for stage in variants.values()),
        outputs={key: Output(type=kind, name=key) for key, kind in types.items()},
        main_output=first.main_output,
        budget=first.budget,
        checkpoints=Checkpoints(path=saves),
    )
    return {stage.name: stage for stage in (*variants.values(), sweep)}


def _shared_saves(linked: Sequence[tuple[Draft, Stage]], folder: Path) -> str | None:
    """A `checkpoints.path` that each variant's working folder can lead to that variant's own saves."""
    draft, stage = linked[0]
    path, typed = stage.checkpoints.path, draft.written.checkpoints and draft.written.checkpoints.path
    is_relative = typed and not os.path.isabs(os.path.expanduser(typed))
    is_shared = not any(key.lower().startswith("checkpoints") for key in draft.settings) or (
        len(linked) > 1 and all(other.checkpoints.path == path for _, other in linked)
    )
    if not (path and is_relative and is_shared and folder in Path(path).parents):
        return None
    is_named_in_full = path in stage.model_dump_json(include={"command", "arguments", "env"})
    return None if is_named_in_full else path


def _check_parents(stage: Stage, known: Mapping[str, Stage]) -> None:
    for name in sorted(stage.parents):
        if name not in known:
            sweep = known[name.partition("@")[0]]
            raise ValueError(f"{sweep.name} has no variant {name}{advice(name, sweep.variants)}")
    for source in stage.inputs.values():
        if source.best:
            _check_best(known[source.stage or ""], known[source.best.stage], known)


def _check_best(sweep: Stage, scorer: Stage, known: Mapping[str, Stage]) -> None:
    if not sweep.sweep:
        raise ValueError(
            f"`best` chooses among variants, and {sweep.name} neither has a matrix nor reads one"
        )
    theirs, ours = ([known[name].variant for name in each.variants] for each in (scorer, sweep))
    if len(theirs) != len(ours) or any(variant not in theirs for variant in ours):
        runs = listing(scorer.variants) or "only once"
        raise ValueError(
            f"`best` needs one value for each variant of {sweep.name}, but {scorer.name} runs {runs}; "
            f"have it read {sweep.name}, and no other matrix"
        )


def _readings(
    stage: Stage, own: Variant, known: Mapping[str, Stage]
) -> list[tuple[Variant, dict[str, Input]]]:
    """Each way to read one variant of every sweep among the inputs. Those of one matrix go together."""
    readings = [(own, stage.inputs)]
    for key, source in stage.inputs.items():
        if source.stage and known[source.stage].sweep and not source.best:
            readings = [
                (variant | parent.variant, inputs | {key: source.model_copy(update={"stage": parent.name})})
                for variant, inputs in readings
                for parent in (known[name] for name in known[source.stage].variants)
                if all(variant.get(sweep, values) == values for sweep, values in parent.variant.items())
            ]
            if len(readings) > MOST_VARIANTS:
                raise ValueError(f"reading these matrices {too_many(len(readings))}")
    if not readings:
        raise ValueError("the sweeps that it reads have no variant in common")
    return readings
