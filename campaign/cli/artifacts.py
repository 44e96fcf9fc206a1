"""`campaign artifacts`: lists, verifies, pins and prunes outputs and checkpoints, and shows their lineage."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from campaign.base.errors import BadInput
from campaign.cli import options
from campaign.cli.printing import print_json, say

if TYPE_CHECKING:
    from campaign.journal.catalog import Entry
    from campaign.journal.state import State

app = typer.Typer(help="List, verify, pin and prune outputs and checkpoints, and trace their lineage.")

Reference = Annotated[
    str, typer.Argument(metavar="ARTIFACT", help="Such as sft.hf, pretrain@9000 or checkpoint-729-hf.")
]
Selection = Annotated[
    list[str] | None, typer.Argument(metavar="[ARTIFACT|STAGE]...", help="By default, all.")
]


@app.callback(invoke_without_command=True)
def artifacts(context: typer.Context, directory: options.Dir = None, as_json: options.Json = False) -> None:
    context.obj = (directory, as_json)
    if context.invoked_subcommand is None:
        list_artifacts(context)


def _open(context: typer.Context, directory: Path | None, as_json: bool) -> tuple["State", bool]:
    """The options may stand before the subcommand or after it."""
    return options.open_campaign(directory or context.obj[0]), as_json or context.obj[1]


def _select(state: "State", names: list[str] | None) -> list["Entry"]:
    from campaign.journal.catalog import entries, resolve

    known, chosen = entries(state), []
    for name in names or ():
        if name in state.plans.stages:
            chosen += [
                entry for entry in known if entry.stage in (name, *state.plans.stages[name].stage.variants)
            ]
        else:
            chosen.append(resolve(state, name, known))
    return chosen if names else known


def _size(count: float) -> str:
    power = min(4, (len(str(int(count))) - 1) // 3)
    return f"{count / 1000**power:.3g} {['B', 'kB', 'MB', 'GB', 'TB'][power]}"


@app.command("list")
def list_artifacts(
    context: typer.Context,
    names: Selection = None,
    directory: options.Dir = None,
    as_json: options.Json = False,
) -> None:
    """Show the committed outputs and checkpoints."""
    from campaign.report.artifacts import describe_entry

    state, as_json = _open(context, directory, as_json)
    rows = [describe_entry(state, entry) for entry in _select(state, names)]
    if as_json:
        print_json({"artifacts": rows})
        return
    widths = [max((len(str(row[key])) for row in rows), default=0) for key in ("ref", "name")]
    for row in rows:
        named = f"{row['ref']:<{widths[0]}}  {row['name']:<{widths[1]}}"
        pinned = "  pinned" if row["pinned"] else ""
        say(f"{named}  {row['type'] or '?':<14}  {_size(row['bytes']):>7}{pinned}")
    if not rows:
        say("Nothing is committed yet.")


@app.command()
def verify(
    context: typer.Context,
    names: Selection = None,
    directory: options.Dir = None,
    as_json: options.Json = False,
) -> None:
    """Read every byte against its checksum. Exits 1 if any has changed."""
    from rich.console import Console
    from rich.progress import track

    from campaign.journal.catalog import entries
    from campaign.report.artifacts import damage_of

    state, as_json = _open(context, directory, as_json)
    chosen = _select(state, names)
    shown = (
        track(chosen, "Verifying", console=Console(stderr=True), transient=True)
        if sys.stderr.isatty()
        else chosen
    )
    found = {entry: damage for entry in shown if (damage := damage_of(entry))}
    state.refresh()
    still_there = set(entries(state))  # a running stage prunes as it goes
    damaged = [
        {"ref": e.reference, "path": str(e.path), "damage": why}
        for e, why in found.items()
        if e in still_there
    ]
    if as_json:
        print_json({"ok": not damaged, "checked": len(chosen), "damaged": damaged})
    else:
        for row in damaged:
            say(f"{row['ref']}: {row['damage']} in {row['path']}")
        say(f"{len(chosen) - len(damaged)} of {len(chosen)} artifacts are intact.")
    raise typer.Exit(int(bool(damaged)))


@app.command()
def pin(
    context: typer.Context,
    artifact: Reference,
    remove: Annotated[bool, typer.Option("--remove", help="Take the pin away.")] = False,
    directory: options.Dir = None,
    as_json: options.Json = False,
) -> None:
    """Keep a checkpoint, whatever `keep` or its trainer's own clean-up says."""
    from campaign.chain.stage_run import StageRun
    from campaign.checkpoints.held_copies import hold_checkpoint
    from campaign.checkpoints.retention import pin_name
    from campaign.journal.catalog import resolve
    from campaign.journal.commands import append_command

    state, as_json = _open(context, directory, as_json)
    entry = resolve(state, artifact)
    if entry.output is None and entry.step is not None:
        append_command(
            state.run.commands,
            "unpin" if remove else "pin",
            [pin_name(entry.stage, entry.generation, entry.step)],
        )
        state.refresh()
        if not remove:
            run = StageRun(state, state.plans.of_generation(entry.stage, entry.generation))
            if not hold_checkpoint(run, entry.step).exists():
                raise BadInput(f"{entry.reference} was pruned a moment ago")
    if as_json:
        print_json({"ref": entry.reference, "pinned": not remove})
    elif entry.output:
        say(f"{entry.reference} is an output, and is never deleted.")
    else:
        say(f"{entry.reference} is {'no longer pinned' if remove else 'pinned'}.")


@app.command()
def prune(
    context: typer.Context,
    stages: Annotated[list[str] | None, typer.Argument(metavar="[STAGE]...", help="By default, all.")] = None,
    keep: Annotated[int | None, typer.Option(min=1, help="In place of each stage's own `keep`.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    directory: options.Dir = None,
    as_json: options.Json = False,
) -> None:
    """Delete the checkpoints that `keep` lets go, and the copies and leftovers that nothing needs."""
    from campaign.chain.stage_run import StageRun
    from campaign.checkpoints import cleanup, held_copies, retention

    state, as_json = _open(context, directory, as_json)
    gone: list[str] = []
    copies: list[str] = []
    named = [state.stage_named(name).stage for name in stages or state.plans.stages]
    names = dict.fromkeys(each for stage in named for each in stage.variants or [stage.name])
    for run in [StageRun(state, state.stage_named(name)) for name in names]:
        if not dry_run:
            cleanup.clear_leftovers(run)
        gone += (
            f"{run.name}@{step}" for step in (retention.prunable if dry_run else retention.prune)(run, keep)
        )
        for each in cleanup.all_generations(state, run.name):
            steps = (held_copies.unneeded_copies if dry_run else held_copies.free_copies)(each)
            copies += (f"{run.name}@{step}" for step in steps)
        if retention.is_in_doubt(run):
            say(f"{run.name} keeps all its checkpoints while its latest steps are in doubt.", as_json)
    if as_json:
        print_json({"dry_run": dry_run, "pruned": gone, "copies": copies})
        return
    deleted = [*gone, *(f"the copy of {name}" for name in copies)]
    say(f"{'Would delete' if dry_run else 'Deleted'} {', '.join(deleted) or 'nothing'}.")


@app.command()
def lineage(
    context: typer.Context, artifact: Reference, directory: options.Dir = None, as_json: options.Json = False
) -> None:
    """Walk back from an artifact to the start: code, arguments, data, jobs and hosts."""
    from campaign.journal.catalog import resolve
    from campaign.report.artifacts import lineage_of

    state, as_json = _open(context, directory, as_json)
    report = lineage_of(resolve(state, artifact))
    if as_json:
        print_json(report)
        return
    for made in report["lineage"]:
        say(
            f"{made['stage']}/{made['name']} ({made['type']}, {made['id'][:8]}) "
            f"of {made['campaign']} on {made['site']}"
        )
        for key, text in _facts(made):
            say(f"  {key:<9} {text}")


def _choice_facts(name: str, choice: dict[str, Any]) -> list[tuple[str, str]]:
    chooser = f", by job {choice['job']}" if choice["job"] else ""
    return [
        ("chose", f"{choice['winner']} for {name}{chooser}"),
        *(
            ("among", f"{each['stage']}: {'none, as ' + each['reason'] if each['reason'] else each['value']}")
            for each in choice["candidates"]
        ),
    ]


def _facts(made: dict[str, Any]) -> list[tuple[str, str]]:
    body = made["recipe"] or made["function"] or made["command"]
    facts = [
        *(("from", f"{parent['input']} <- {parent['location']}") for parent in made["parents"]),
        *(fact for name, choice in made.get("choices", {}).items() for fact in _choice_facts(name, choice)),
        ("variant", ", ".join(f"{key}={value}" for key, value in made.get("variant", {}).items())),
        ("ran", body if isinstance(body, str) else " ".join(body)),
        ("with", json.dumps(made["arguments"]) if made["arguments"] else ""),
        ("code", " ".join(f"{key} {value}" for key, value in made["code"].items() if value)),
        ("jobs", f"{', '.join(made['jobs'])} on {', '.join(made['hosts'])}"),
        ("versions", ", ".join(f"{name} {version}" for name, version in made["versions"].items())),
        *(("set aside", f"step {setback['step']}, as {setback['reason']}") for setback in made["set_aside"]),
        *(("rollback", f"to step {old['to_step']}: {old['reason']}") for old in made["rollbacks"]),
        *(("skipped", "steps {} to {}".format(*old["skip"])) for old in made["rollbacks"] if old["skip"]),
    ]
    return [(key, text) for key, text in facts if text]
