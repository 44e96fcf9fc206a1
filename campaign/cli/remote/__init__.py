"""`campaign remote`: through Globus."""

import typer

app = typer.Typer(
    help="Start, follow and stop a campaign from afar, and move artifacts, through Globus.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


def add_commands() -> None:
    """Only when one is about to run: Typer builds every command that it knows at each start."""
    from campaign.cli.remote import flow, handle, send, setup, steer

    steering = (steer.run, steer.status, steer.stop, steer.branch)
    for command in (setup.login, setup.register, *steering, send.send, flow.flow, handle.handle):
        app.command()(command)
