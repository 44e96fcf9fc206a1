"""The `campaign` command. Commands import what they need as they run, so that each starts quickly."""

import contextlib
import io
import logging
import os
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import campaign
from campaign.base.errors import CampaignError
from campaign.base.job_log import logging_to
from campaign.cli import (
    artifacts,
    branch,
    check,
    doctor,
    explain,
    forecast,
    hosts,
    init,
    launch,
    listing,
    logs,
    printing,
    remote,
    replay,
    report,
    rollback,
    run,
    schema,
    status,
    stop,
)
from campaign.node.diagnostics import LEVEL_VARIABLE, ignoring
from campaign_providers.jobs import SchedulerError
from campaign_providers.registry import PluginError

log = logging.getLogger(__name__)

GROUPS = {
    "Start": ("init", "check", "doctor", "forecast", "run"),
    "Follow": ("status", "list", "logs", "explain", "report"),
    "Step in": ("stop", "branch", "rollback", "hosts", "artifacts"),
    "Other tools": ("launch", "remote", "replay", "schema"),
}


class GroupedCommands(TyperGroup):
    """Lists the commands under the headings of `GROUPS`, each with its first sentence."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for heading, names in GROUPS.items():
            with formatter.section(heading):
                formatter.write_dl(
                    [(name.ljust(width), self.commands[name].get_short_help_str(200)) for name in names]
                )


app = typer.Typer(
    cls=GroupedCommands,
    help="Run a training campaign as chains of jobs that recover by themselves.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    init.init,
    check.check,
    run.run,
    status.status,
    logs.logs,
    stop.stop,
    explain.explain,
    branch.branch,
    rollback.rollback,
    replay.replay,
    forecast.forecast,
    report.report,
    doctor.doctor,
    schema.schema,
):
    app.command()(command)
app.command("list")(listing.list_campaigns)
app.add_typer(artifacts.app, name="artifacts")
app.add_typer(hosts.app, name="hosts")
app.add_typer(remote.app, name="remote")
app.command()(launch.launch)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"campaign {campaign.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None: ...


def _run(arguments: list[str]) -> tuple[int, str | None]:
    """The exit code, and the error if there was one."""
    try:
        if arguments[:1] == ["launch"]:  # it takes ezpz's flags, which only argparse can read
            return launch.main(arguments[1:]), None
        if arguments[:1] == ["remote"] or "_CAMPAIGN_COMPLETE" in os.environ:
            remote.add_commands()
        app(arguments, prog_name="campaign")
    except SystemExit as leaving:
        return int(leaving.code or 0), None
    except CampaignError as error:
        log.debug("The command failed.", exc_info=True)
        return error.exit_code, str(error)
    except (PluginError, SchedulerError) as error:
        log.debug("The command failed.", exc_info=True)
        return 1, str(error)
    except KeyboardInterrupt:
        return 130, None
    except BrokenPipeError:
        log.debug("The reader of standard output has gone.")
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        log.debug("The command failed.", exc_info=True)
        return 1, f"{error.filename}: {error.strerror}" if error.filename else str(error)
    return 0, None


def _logging(arguments: list[str]) -> contextlib.AbstractContextManager[None]:
    """Log to stderr from the level that CAMPAIGN_LOG_LEVEL names. Without it, only warnings are printed."""
    if not os.environ.get(LEVEL_VARIABLE) or arguments[:1] == ["launch"]:  # which echoes its job's log
        return contextlib.nullcontext()
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    return logging_to(handler)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace", line_buffering=True)
    arguments = sys.argv[1:]
    with _logging(arguments):
        code, error = _run(arguments)
    if error:
        print(f"campaign: {error}", file=sys.stderr)
    if code and "--json" in arguments and arguments[0] != "launch" and not printing.printed_json:
        with ignoring("print the error as JSON", BrokenPipeError):
            printing.print_json({"error": error or "the command did not finish; see standard error"})
    sys.exit(code)
