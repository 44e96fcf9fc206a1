"""Finds the campaign file, run directory and transferred data that a request names, on the site."""

import json
import logging
import os
from pathlib import Path

from campaign.base.errors import BadInput
from campaign.journal.index import add_to_index
from campaign.journal.layout import RunDir, is_run_directory
from campaign.journal.state import State
from campaign.remote.config import load_config
from campaign.remote.protocol import Place, Request
from campaign.remote.verification import transfer_damage
from campaign.spec.load import load_plan

WORKDIR = "~/campaigns"

log = logging.getLogger(__name__)


def workdir(request: Request) -> Path:
    return Path(os.path.abspath(os.path.expanduser(request.workdir or WORKDIR)))


def site_path(request: Request, text: str) -> Path:
    """A relative path starts at the request's work directory, or else where the handler runs."""
    return (workdir(request) if request.workdir else Path.cwd()) / os.path.expanduser(text)


def campaign_file(request: Request) -> Path:
    if request.files is None:
        return site_path(request, request.file or "")
    return workdir(request) / (request.name or "") / (request.file or "")


def overrides(request: Request) -> list[str]:
    """The `--set` overrides of the campaign's file. A branch has none: its own apply to its stage."""
    if request.action == "branch":
        return []
    if not (request.landed and request.input):
        return request.set
    stage, _, slot = request.input.partition(".")
    quoted = json.dumps(str(_transferred_path(request.landed)), ensure_ascii=False)
    return [*request.set, f"stages.{stage}.inputs.{slot}.from={quoted}"]


def run_directory(request: Request) -> Path:
    if request.dir:
        return site_path(request, request.dir)
    if request.name and (request.files is not None or not request.file):
        return workdir(request) / request.name / "runs" / request.name
    if not request.file:
        return _only(sorted(workdir(request).glob("*/runs/*")), workdir(request))
    file = campaign_file(request)
    try:
        plan = load_plan(file, request.profile, overrides(request))
    except BadInput as error:
        if request.action == "run":
            raise
        log.debug("Looking for the run directory without the campaign file: %s", error)
        try:  # a campaign can be stopped or repaired while its file is being edited
            return _only(sorted(file.parent.glob("runs/*")), file.parent)
        except BadInput:
            raise error from None
    return plan.folder / "runs" / plan.name


def _only(candidates: list[Path], where: Path) -> Path:
    found = list(filter(is_run_directory, candidates))
    if len(found) == 1:
        return found[0]
    if found:
        raise BadInput(f"{where} holds several campaigns: name one of {', '.join(p.name for p in found)}")
    raise BadInput(f"there is no campaign under {where}: name its run directory with --dir")


def open_campaign(directory: Path) -> State:
    run = RunDir(directory)
    run.expect(run.name)
    add_to_index(run)
    return State(run, "remote")


def _transferred_path(place: Place) -> Path:
    """Where a Flow has put what it transferred."""
    return load_config().local_path(f"{place.id}/{place.path.lstrip('/')}")


def verified_transfer(place: Place) -> Path:
    landed = _transferred_path(place)
    if flaw := transfer_damage(landed):
        raise BadInput(f"{landed} is not usable: {flaw}; nothing was started, so run the Flow again")
    return landed
