# ruff: noqa: RUF012  (pydantic copies mutable defaults)
"""Stages as they were declared. Each numbered plan adds, replaces or removes some."""

from typing import Literal

from campaign.spec.model import Model
from campaign.spec.stage import Stage

Origin = Literal["file", "python", "branch", "every", "launch"]


class StageVersion(Model):
    stage: Stage
    origin: Origin
    generation: int = 1  # goes up when the stage has to start afresh
    revision: int = 0  # the plan that made this declaration
    source: str | None = None  # the frozen copy, in the run directory's `source`
    source_revision: int = 0  # the last plan that changed the source's contents
    commit: str | None = None  # as `git describe` gave it
    folder: str  # of which that is a copy
    workdir: str  # relative to the run directory, or absolute if nothing is frozen
    base_env: dict[str, str] = {}  # the declarer's PATH, which PBS would not pass on
    downloads: dict[str, str] = {}  # where each input from the hub or another campaign is kept
