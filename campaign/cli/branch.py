"""`campaign branch`: adds a stage that starts from a checkpoint, and queues its first job."""

from typing import Annotated

import typer

from campaign.cli import options
from campaign.cli.printing import print_json, say


def branch(
    artifact: Annotated[
        str, typer.Argument(metavar="ARTIFACT", help="Such as checkpoint-729-hf or pretrain@9000.")
    ],
    like: Annotated[str, typer.Option(metavar="STAGE", help="The stage to copy.")],
    name: Annotated[str, typer.Option(metavar="NEW", help="The new stage's name.")],
    overrides: options.Set = None,
    slot: Annotated[
        str | None,
        typer.Option("--input", help="The input that the artifact replaces, if that is not clear."),
    ] = None,
    directory: options.Dir = None,
    as_json: options.Json = False,
) -> None:
    """Add a stage that starts from a checkpoint, to a running or a finished campaign."""
    from campaign.chain.environment import shared_workdir
    from campaign.chain.reconcile import reconcile
    from campaign.plan.branch import branch as add_branch
    from campaign.plan.start_from import check_start_from
    from campaign.remote.transfers import advance_transfers
    from campaign.report.status import describe
    from campaign.spec.stage import START_FROM

    state = options.open_campaign(directory)
    added = add_branch(state, artifact, like, name, overrides or (), slot)
    say(f"Added {name}, like {like}, from {artifact}." if added else f"{name} is there already.", as_json)
    version = state.stage_named(name)
    if added and START_FROM in version.stage.inputs:
        doubt = check_start_from(version.stage, shared_workdir(state.run, version))
        if doubt:
            say(f"warning: {doubt}", as_json)
        elif version.stage.adapter != "off":
            say(
                f"An adapter loads its input {START_FROM} before step 1. A script that has no adapter must "
                "read $CAMPAIGN_INPUT_START_FROM itself.",
                as_json,
            )
    for line in advance_transfers(state):
        say(line, as_json)
    report = reconcile(state)
    status = describe(state, report.jobs)
    stage = status["stages"][name]
    if as_json:
        print_json(status)
    else:
        say(f"{name}: {stage['state']}. {stage['reason']}".strip())
    raise typer.Exit(int(stage["state"] == "failed" or name in report.errors))
