"""Takes outputs from the places where a script writes them.

The places are listed before each attempt and after it. What the attempt wrote is linked into its staging
folder, where it is judged like any other output, and is copied only if the stage is done. The script's own
files are never moved or changed.
"""

import logging
import os
from pathlib import Path

from campaign.base.disk import Record, copy, make_folder, read_record, remove, write_record
from campaign.base.errors import CampaignError
from campaign.base.storage import may_pass, retrying
from campaign.chain.environment import output_places
from campaign.chain.stage_run import StageRun
from campaign.job.output_files import (
    LONE_FILE,
    Listing,
    Selection,
    Stamp,
    list_place,
    select_files,
    written_so_far,
)
from campaign.job.outputs import staged_outputs
from campaign.journal.lease import Lease
from campaign.node.trainer.protocol import ORDERED

_MOST_NAMES = 4

log = logging.getLogger(__name__)


class OutputPlaces:
    """Tells what one attempt wrote at its outputs' places from what lay there. Make it before the launch."""

    def __init__(self, run: StageRun, lease: Lease) -> None:
        self._run, self._lease = run, lease
        self._places = output_places(run.dir, run.version)
        self._file = run.dir.output_listings(run.name, run.version.generation)
        self._before: dict[str, Listing] = {}
        self._earlier: dict[str, Listing] = {}
        self._after: dict[str, Listing] = {}
        self._selections: dict[str, Selection] = {}
        self._finished: dict[str, Record] = {}  # by an attempt that was killed as its outputs were copied
        if self._places:
            self._list_before()

    def link(self) -> str | None:
        """Once the ranks are gone: stage links to the outputs. Says what is wrong with the first bad one."""
        staged = staged_outputs(self._run.stage, self._lease)
        for name, place in self._places.items():
            try:
                self._after[name] = self._list(name, place)
            except PermissionError as error:
                return f"its output {name} cannot be read ({error})"
            taken, left_out = self._selections[name] = self._select(name)
            self._clear(staged[name].path)
            for file in taken:
                make_folder((staged[name].path / file).parent)
                _link(staged[name].path / file, place / file)
            if flaw := staged[name].flaw():
                if not left_out:
                    return f"its output {name} {flaw} at {place}"
                old = f"{_some(left_out, place)} at {place} dates from before this attempt"
                return f"its output {name} {flaw if taken else 'was not written'}: {old}"
        return None

    def copy(self) -> str | None:
        """Put copies in place of the links. Says what is wrong if an output has changed meanwhile."""
        if not self._places:
            return None
        self._finished = {
            name: {"version": self._version(), "files": self._after[name], "taken": selection.taken}
            for name, selection in self._selections.items()
        }
        self._write()
        staged = staged_outputs(self._run.stage, self._lease)
        for name, place in self._places.items():
            taken = self._selections[name].taken
            try:
                for file in taken:
                    copy(place / file, staged[name].path / file)  # it unlinks the link first
                now = self._list(name, place)
            except OSError as error:
                self._lease.check()
                if may_pass(error):
                    raise
                return f"its output {name} cannot be copied ({error})"
            if changed := [file for file in taken if now.get(file) != self._after[name][file]]:
                return f"its output {name} changed as it was copied: {_some(changed, place)} at {place}"
        return None

    def warning(self) -> str | None:
        """Names the files at the places that were not committed."""
        lines = [
            f"The output {name} leaves out {_some(left_out, self._places[name])} in {self._places[name]}, "
            "which the last attempt did not write."
            for name, (_, left_out) in self._selections.items()
            if left_out
        ]
        return " ".join(lines) or None

    def _list_before(self) -> None:
        last = self._read()
        for name, place in self._places.items():
            self._before[name], self._earlier[name] = self._list_if_allowed(name, place), {}
            if old := last.get(name):
                then = self._run.dir.path / old["path"]  # an update may have given it another working folder
                left = self._before[name] if then == place else self._list_if_allowed(name, then)
                self._earlier[name] = written_so_far(left, _listing(old["before"]), _listing(old["earlier"]))
                if old["finished"]:
                    self._finished[name] = old["finished"]
        self._write()

    def _select(self, name: str) -> Selection:
        """A script that finds its finished output may leave it alone. That output still counts."""
        now, finished = self._after[name], self._finished.get(name)
        if finished and finished["version"] == self._version() and _listing(finished["files"]) == now:
            return Selection(finished["taken"], sorted(now.keys() - set(finished["taken"])))
        kind = self._run.stage.outputs[name].type
        return select_files(kind, now, self._before[name], self._earlier[name])

    def _version(self) -> list[int]:
        """An update or a rollback outdates a finished output."""
        return [self._run.version.revision, len(self._run.generation.rollbacks)]

    def _list(self, name: str, place: Path) -> Listing:
        folder = self._run.checkpoint_folder.resolve()
        saves = {folder / each for each in self._run.generation.checkpoints.values()}
        saves |= {folder, folder / ORDERED, *(Path(os.path.realpath(save)) for save in saves)}
        return list_place(place, self._run.stage.outputs[name].type, saves)

    def _list_if_allowed(self, name: str, place: Path) -> Listing:
        try:
            return self._list(name, place)
        except PermissionError as error:  # `link` reports it, if it lasts
            log.warning("Cannot list %s: %s", place, error)
            return {}

    def _clear(self, staged: Path) -> None:
        self._lease.staged("outputs")  # refuses if a later job has taken over
        remove(staged)

    def _read(self) -> Record:
        try:
            outputs: Record = (read_record(self._file) or {}).get("outputs", {})
        except CampaignError as error:
            log.warning("What earlier attempts wrote is not known, so none of it is committed: %s", error)
            return {}
        return outputs

    def _write(self) -> None:
        outputs = {
            name: {
                "path": self._run.dir.shorten(place),
                "before": self._before[name],
                "earlier": self._earlier[name],
                "finished": self._finished.get(name),
            }
            for name, place in self._places.items()
        }
        self._lease.check()
        write_record(self._file, {"outputs": outputs})


def _listing(stored: Record) -> Listing:
    return {name: Stamp(*values[: len(Stamp._fields)]) for name, values in stored.items()}


@retrying
def _link(link: Path, target: Path) -> None:
    link.unlink(missing_ok=True)  # an earlier try's
    link.symlink_to(target)


def _some(names: list[str], place: Path) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(place.name if name == LONE_FILE else name for name in names[:_MOST_NAMES]) + more
