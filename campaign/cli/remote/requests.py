"""`campaign remote run`, `status`, `stop` and `branch`: each sends one request to a site."""

import os
import time
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from campaign.base.errors import BadInput, CampaignError
from campaign.cli import options
from campaign.cli.printing import print_json, say
from campaign.cli.remote.shared import EndpointName, SiteDir, Update, connect, given

TIMEOUT_SECONDS = 900

Campaign = Annotated[
    str | None,
    typer.Argument(metavar="[CAMPAIGN]", help="Its name or its file; by default the only one on the site."),
]
Key = Annotated[
    str | None, typer.Option(help="Requests with one key are carried out once. By default a new one.")
]
Timeout = Annotated[float, typer.Option(min=0, metavar="SECONDS", help="How long to wait for an answer.")]
OnSite = Annotated[bool, typer.Option("--on-site", help="The file is a path on the site, and is not sent.")]


class _SiteConnection:
    """Sends requests to one endpoint, prints the reply's messages, and raises its error."""

    def __init__(self, endpoint: str | None, timeout: float, as_json: bool) -> None:
        from campaign.remote.config import load_config

        self.endpoint, self.timeout, self.as_json = load_config().endpoint(endpoint), timeout, as_json
        self._compute: Any = None

    def ask(self, action: str, **fields: Any) -> dict[str, Any]:
        """The campaign's status once the request is carried out."""
        from campaign.remote.protocol import VERSION, validate

        request = given(version=VERSION, action=action, workdir=self.endpoint.workdir, **fields)
        validate(request)
        self._compute = self._compute or connect(self.as_json)
        try:
            reply = self._compute.call(self.endpoint, request, self.timeout)
        except KeyboardInterrupt:
            if "key" in request:
                say(f"The request may yet be carried out. Its --key is {request['key']}.", as_json=True)
            raise
        for line in reply.get("messages", ()):
            say(line, self.as_json)
        if not reply["ok"]:
            kind = BadInput if reply.get("code") == BadInput.exit_code else CampaignError
            raise kind(reply.get("error"))
        return dict(reply["status"])


def _new_key() -> str:
    return os.urandom(12).hex()


def _campaign_fields(campaign: str | None, directory: str | None, on_site: bool) -> dict[str, Any]:
    """The request's keys that name the campaign.

    Of a local file only the name is read, so that a half-edited file cannot prevent a stop.
    """
    from campaign.spec.document import read_document
    from campaign.spec.values import safe_name

    if directory or not campaign:
        return {"dir": directory}
    if on_site:
        return {"file": campaign}
    if not Path(campaign).is_file():
        if safe_name(campaign) != campaign:
            raise BadInput(f"{campaign} is neither a campaign's name nor a file here; is it --on-site?")
        return {"name": campaign}
    document = read_document(Path(campaign), "give the campaign's name instead")
    return {"name": str(document.get("name") or safe_name(Path(campaign).stem) or "campaign")}


def run(
    file: options.File,
    endpoint: EndpointName = None,
    profile: options.Profile = None,
    overrides: options.Set = None,
    update: Update = False,
    repair: Annotated[bool, typer.Option("--repair", help="Only submit what is missing.")] = False,
    on_site: OnSite = False,
    key: Key = None,
    directory: SiteDir = None,
    timeout: Timeout = TIMEOUT_SECONDS,
    as_json: options.Json = False,
) -> None:
    """Send a campaign to a site and start or continue it. Returns once its first job is queued."""
    from campaign.cli.status import finish
    from campaign.remote.bundle import pack
    from campaign.spec.load import load_plan

    if repair and update:
        raise BadInput("--repair changes nothing, so it does not go with --update")
    site = _SiteConnection(endpoint, timeout, as_json)
    fields: dict[str, Any] = {"file": str(file), "dir": directory, "profile": profile, "set": overrides}
    if not on_site:
        plan = load_plan(file, profile, overrides or [])
        fields |= {"name": plan.name, "file": None}
        if not repair:
            files, warnings = pack(plan, file)
            fields |= {"file": file.name, "files": files}
            for line in warnings:
                say(line, as_json)
    if repair:
        finish(site.ask("repair", **fields), as_json)
    finish(site.ask("run", key=key or _new_key(), update=update, **fields), as_json)


def status(
    campaign: Campaign = None,
    endpoint: EndpointName = None,
    watch: Annotated[bool, typer.Option("--watch", help="Keep asking until the campaign ends.")] = False,
    every: Annotated[float, typer.Option(min=1, metavar="SECONDS", help="With --watch, how often.")] = 60,
    on_site: OnSite = False,
    directory: SiteDir = None,
    timeout: Timeout = TIMEOUT_SECONDS,
    as_json: options.Json = False,
) -> None:
    """Show where a campaign on a site stands. Exits 1 if it has failed, is stopped, or needs attention."""
    from campaign.cli.status import finish
    from campaign.cli.view import print_status
    from campaign.remote.errors import Unreachable
    from campaign.report.status import SETTLED

    site = _SiteConnection(endpoint, timeout, as_json)
    report, shown = site.ask("status", **_campaign_fields(campaign, directory, on_site)), None
    while watch and report["state"] not in SETTLED:
        stages = report["stages"].values()
        summary = [
            report["state"],
            report.get("attention"),
            *((s["state"], s["step"], len(s["attempts"])) for s in stages),
        ]
        if summary != shown and not as_json:
            print_status(report)
        shown = summary
        time.sleep(every)
        try:
            report = site.ask("status", dir=report["dir"])
        except Unreachable as error:
            say(f"Still watching: {error}.", as_json=True)
    finish(report, as_json)


def stop(
    campaign: Campaign = None,
    endpoint: EndpointName = None,
    stages: Annotated[
        list[str] | None, typer.Option("--stage", metavar="STAGE", help="By default, all.")
    ] = None,
    now: Annotated[bool, typer.Option("--now", help="Do not wait for a last checkpoint.")] = False,
    on_site: OnSite = False,
    key: Key = None,
    directory: SiteDir = None,
    timeout: Timeout = TIMEOUT_SECONDS,
    as_json: options.Json = False,
) -> None:
    """Stop a campaign on a site. Its running jobs save a last checkpoint after this has returned."""
    which = _campaign_fields(campaign, directory, on_site)
    report = _SiteConnection(endpoint, timeout, as_json).ask(
        "stop", key=key or _new_key(), stages=stages, now=now, **which
    )
    _finish(report, as_json)


def branch(
    artifact: Annotated[str, typer.Argument(metavar="ARTIFACT", help="Of the campaign, or a globus:// URL.")],
    like: Annotated[str, typer.Option(metavar="STAGE", help="The stage to copy.")],
    name: Annotated[str, typer.Option(metavar="NEW", help="The new stage's name.")],
    campaign: Campaign = None,
    endpoint: EndpointName = None,
    overrides: options.Set = None,
    slot: Annotated[str | None, typer.Option("--input", help="The input that the artifact replaces.")] = None,
    on_site: OnSite = False,
    key: Key = None,
    directory: SiteDir = None,
    timeout: Timeout = TIMEOUT_SECONDS,
    as_json: options.Json = False,
) -> None:
    """Add a stage that starts from a checkpoint to a campaign on a site."""
    fields = {"artifact": artifact, "like": like, "branch": name, "set": overrides, "input": slot}
    which = _campaign_fields(campaign, directory, on_site)
    site = _SiteConnection(endpoint, timeout, as_json)
    _finish(site.ask("branch", key=key or _new_key(), **fields, **which), as_json)


def _finish(report: dict[str, Any], as_json: bool) -> NoReturn:
    if as_json:
        print_json(report)
    raise typer.Exit
