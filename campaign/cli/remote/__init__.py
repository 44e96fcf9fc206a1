"""`campaign remote`: the commands that work through Globus."""

import typer

app = typer.Typer(
    help="Start, follow and stop a campaign from afar, and move artifacts, through Globus.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


def add_commands() -> None:
    """Only when one is about to run: Typer builds every command that it knows at each start."""
    from campaign.cli.remote import flow, handle, requests, send, setup

    site_commands = (requests.run, requests.status, requests.stop, requests.branch)
    for command in (setup.login, setup.register, *site_commands, send.send, flow.flow, handle.handle):
        app.command()(command)
