"""Notices that a trainer saves in a way that we cannot read, and whether it then resumes by itself."""

import itertools
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from campaign.base import clock
from campaign.base.files import exists, files_under, is_folder_entry, status_of
from campaign.chain.stage_run import StageRun
from campaign.checkpoints.layouts import DECLARED, MARKER, FoundCheckpoint
from campaign.checkpoints.listing import FolderLister
from campaign.checkpoints.logged_steps import LoggedSteps
from campaign.checkpoints.overwritten import WENT_ON_SECONDS, Copier
from campaign.checkpoints.series import TEMPORARY_NAME, is_named_like_a_copy
from campaign.checkpoints.truncation import plain_damage
from campaign.journal.curves import Point, read_curve
from campaign.journal.events import CheckpointsUnrecognised
from campaign.policy.resume import STEPS_COMPARED, starts_over

SEARCH_SECONDS = 5  # between two searches for strays; also how long one must have lain there
ASYNC_SAVE_SECONDS = 120  # for which a framework's save may lie untouched and unfinished while it trains
MOST_ENTRIES = 2000  # in one search

_SAVE = re.compile(
    r"ckpt|checkpoint|chkpt|snapshot|(?<![a-z])(state|model|weights|save|resume|last|latest|optim)"
    r"|(step|iter|epoch)[-_=]?\d|\.(pth?|safetensors|distcp|msgpack|h5|keras)$",
    re.IGNORECASE,
)
_NO_SAVE = re.compile(
    r"\.(log|out|err|txt|md|csv|tsv|jsonl|ya?ml|toml|py|sh|lock|png|jpe?g|gif|svg|pdf|html|wav|mp4)$|tfevents"
    r"|(?<![a-z])(logs?|wandb|tensorboard|mlruns|cache|tokenizer|vocab|config|args|hparams|metrics|results?"
    r"|rollouts?|predictions?|trace|profile)(?![a-z])",
    re.IGNORECASE,
)
_EXPORT = re.compile(r"(pytorch_|adapter_)?model[-.].*")  # beside a config.json

log = logging.getLogger(__name__)


class UnrecognisedSaves:
    """Records `CheckpointsUnrecognised` for a stage that has no checkpoint. Serves one attempt.

    One save that is not whole is torn. Several are of a kind that we misread, and so is one after which the
    trainer went on. A stray is a whole file that looks like a save, and is named like no checkpoint.
    """

    def __init__(self, run: StageRun, lister: FolderLister, steps: LoggedSteps) -> None:
        self._run, self._lister, self._steps = run, lister, steps
        self._never_whole: set[int] = set()
        self._next_search = 0.0
        self._earlier: list[Point] = []

    def look(self, found: Sequence[FoundCheckpoint], ranks_stopped: bool) -> None:
        """`found` is all that is named like a checkpoint."""
        generation = self._run.generation
        if generation.committed_at or not self._run.attempts or self._run.stage.recipe:
            return
        if generation.unrecognised and not generation.only_strays:
            return
        self._never_whole |= {each.step for each in found if each.flaw}
        if found and all(each.flaw for each in found):
            if len(self._never_whole) > 1 or self._went_on_after(found[0]):
                self._record(found[0].path, f"cannot be resumed from, as {found[0].flaw}", stray=False)
        elif found or generation.unrecognised or "save" in self._run.attempts[-1].can:
            return
        elif stray := self._find_stray(ranks_stopped):
            pattern = self._run.stage.checkpoints.pattern
            why = f"the pattern {pattern} does not match it" if pattern else "is in no known layout"
            self._record(stray, f"looks like a save, and {why}", stray=True)

    def look_at_original(self, copier: Copier) -> None:
        """For a checkpoint that is overwritten, and is not whole now."""
        generation, logged = self._run.generation, self._steps.all()
        went_on = logged and logged[-1][0] - copier.written_at > WENT_ON_SECONDS
        if went_on and copier.lacks_marker and not (generation.committed_at or generation.unrecognised):
            path = self._lister.root / (self._run.stage.checkpoints.pattern or "")
            self._record(path, f"cannot be resumed from, as {copier.flaw}", stray=False)

    def _record(self, path: Path, what: str, stray: bool) -> None:
        name = path.relative_to(self._lister.root).as_posix()
        self._run.record(CheckpointsUnrecognised(reason=f"{name} {what}", path=name, stray=stray))
        log.warning("No checkpoint has become whole so far: %s %s.", name, what)

    def _went_on_after(self, save: FoundCheckpoint) -> bool:
        """Whether the trainer has logged later steps since it last wrote to the save."""
        logged = self._steps.all()
        if not logged or logged[-1][1] <= save.step:
            return False
        files = files_under(save.path) or [save.path]
        written = max((status.st_mtime for file in files if (status := status_of(file))), default=None)
        is_async = save.layout not in (MARKER, DECLARED) or any(file.suffix == ".distcp" for file in files)
        return written is not None and logged[-1][0] - written > (ASYNC_SAVE_SECONDS if is_async else 0)

    def _find_stray(self, ranks_stopped: bool) -> Path | None:
        """While the ranks run, only one that the trainer has left behind, so that its export is none."""
        if not ranks_stopped and clock.monotonic() < self._next_search:
            return None
        self._next_search = clock.monotonic() + SEARCH_SECONDS
        logged, since = self._steps.all(), self._run.attempts[0].started
        until = clock.now()
        if not ranks_stopped:
            until = min(until - SEARCH_SECONDS, logged[-1][0] if logged else until - ASYNC_SAVE_SECONDS)
        for entry in itertools.islice(self._lister.walk(), MOST_ENTRIES):
            path = Path(entry.path)
            if is_folder_entry(entry) or not self._looks_like_a_save(path):
                continue
            status = status_of(path)
            if not status or not status.st_size or not since <= status.st_mtime <= until:
                continue
            try:
                if not plain_damage(path, None):
                    return path
            except (FileNotFoundError, PermissionError) as error:
                log.debug("Passing over %s: %s", path, error)
        return None

    def _looks_like_a_save(self, path: Path) -> bool:
        name = path.relative_to(self._lister.root).as_posix()
        if not _SAVE.search(name) or _NO_SAVE.search(name):
            return False
        if is_named_like_a_copy(name) or TEMPORARY_NAME.search(name):
            return False
        configs = (path.with_name(config) for config in ("config.json", "adapter_config.json"))
        return not (_EXPORT.fullmatch(path.name) and any(map(exists, configs)))

    def expect_resume(self) -> None:
        """Before an attempt that gets no checkpoint from us: read what its first steps are compared with."""
        run, generation = self._run, self._run.generation
        if not generation.unrecognised or generation.rollbacks or run.version.origin == "launch":
            return
        curves = (read_curve(run.dir.curve(run.name, old.number)) for old in run.attempts)
        losses = (
            [point for point in curve if point.step is not None and point.loss is not None]
            for curve in curves
        )
        earlier = next((points for points in losses if len(points) > STEPS_COMPARED), [])
        # A save from before the compared steps, such as one of step 0, is rightly resumed at the start.
        status = status_of(self._lister.root / (generation.unrecognised_path or "."))
        if earlier and (status is None or status.st_mtime > earlier[STEPS_COMPARED - 1].time):
            self._earlier = earlier

    def started_over(self) -> str | None:
        """Why the attempt has to be ended, if it trains from step 0 beside saves that we cannot read."""
        if not self._earlier or len(first := self._steps.first_losses[:STEPS_COMPARED]) < STEPS_COMPARED:
            return None
        if self._run.generation.committed_at or not starts_over(self._earlier, first):
            self._earlier = []
            return None
        run = self._run
        return (
            f"It began again at step {first[0].step}, though it has saved before "
            f"({run.generation.unrecognised}). "
            "Declare its saves with checkpoints.pattern or checkpoints.marker, have it resume from them by "
            f"itself, or pass `--rerun {run.name}` to start afresh."
        )
