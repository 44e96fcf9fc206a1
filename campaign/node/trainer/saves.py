"""Where a trainer's saves lie, and which of them it resumes from.

The script's own saves stay where it puts them, and the stage's checkpoint folder gets a link to each. Saves
that the job orders lie in that folder, out of sight of the script's retention and pushes.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shutil
import sys
from collections.abc import Callable

from .link import debug, say
from .protocol import ORDERED, AttemptSettings

_UNFINISHED = ".saving-"
EARLIER_RUN = "an earlier run/0"  # the owner of a folder whose saves no stage has made


def is_within(path: str, folder: str) -> bool:
    return (os.path.realpath(path) + os.sep).startswith(os.path.join(os.path.realpath(folder), ""))


class SaveFolders:
    """`own` is the folder for the script's own saves. It is the stage's if another has the script's."""

    def __init__(
        self, settings: AttemptSettings, adapter: str, wanted: str | None, would_overwrite: bool = False
    ) -> None:
        self._settings, self._adapter = settings, adapter
        self._stage = os.environ["CAMPAIGN_CHECKPOINTS"]
        self._ordered = os.path.join(self._stage, ORDERED)
        self.passed_over: str | None = None  # another stage's save, which the script would have loaded
        self.other_owner = self._claim(wanted, would_overwrite) if wanted else None
        self.wanted, self.own = wanted, self._stage if self.other_owner else wanted

    def _claim(self, folder: str, would_overwrite: bool) -> str | None:
        """The first stage to ask keeps a folder, unless its saves are at risk. Returns another owner."""
        claims, owner = self._settings["claims"], self._settings["owner"]
        if is_within(folder, self._stage):
            return None
        claim = os.path.join(claims, hashlib.sha256(os.fsencode(_seen_from(claims, folder))).hexdigest()[:32])
        if not os.path.islink(claim):
            os.makedirs(claims, exist_ok=True)
            with contextlib.suppress(FileExistsError):  # another rank or stage was quicker
                os.symlink(EARLIER_RUN if would_overwrite else owner, claim)
        holder = os.readlink(claim)
        return None if holder == owner else holder

    def verified(self) -> str | None:
        """The checkpoint that the job has chosen, unless the script made it by other means."""
        path = os.environ.get("CAMPAIGN_RESUME")
        if not path:
            return None
        fits = self._settings.get("resume_layout") == self._adapter and not self._settings.get("trains_again")
        return path if fits or is_adapters_checkpoint(path) else None

    def choose(self, named: str | None, means_newest: bool) -> str | None:
        """The script's choice stands, unless it only asks for the newest, or the job has removed it."""
        ours, discarded_since = self.verified(), self._settings.get("discarded_since")
        if named is None:
            return ours
        if not os.path.exists(named):
            return ours if ours or discarded_since else named
        if means_newest and ours:
            return ours
        if means_newest and "start_from" in self._settings and not _is_spelled_out(named):
            return None  # a branch starts from the parent that its lineage names
        has_other_stage = self.other_owner not in (None, EARLIER_RUN)
        is_anothers = has_other_stage and self.wanted and is_within(named, self.wanted)
        if means_newest and is_anothers:
            self.passed_over = None if _is_spelled_out(named) else named
            return None if self.passed_over else named
        if means_newest and discarded_since and os.path.getmtime(named) > discarded_since:
            return None  # this stage wrote it, and the job has left nothing to resume from
        return named

    def before_own_save(self, path: str, name: str) -> None:
        """A new one is linked at once, so that the job finds it if it is torn."""
        if is_within(path, self._stage) or is_overwritten(path):
            return
        target = _seen_from(self._stage, path)
        for entry in os.scandir(self._stage):
            leads_to = os.readlink(entry.path) if entry.is_symlink() else None
            is_sibling = leads_to and os.path.dirname(leads_to) == os.path.dirname(target)
            # Its save is about to be overwritten, or the script has deleted it.
            if leads_to == target or (is_sibling and not os.path.exists(entry.path)):
                with contextlib.suppress(FileNotFoundError):  # the job removes these too
                    os.unlink(entry.path)
        if not os.path.lexists(path):
            self._link(target, name)

    def after_own_save(self, path: str, name: str) -> None:
        if is_within(path, self._stage) and not is_overwritten(path):
            return
        if is_overwritten(path):
            scratch = self.scratch(name)
            os.makedirs(os.path.dirname(scratch), exist_ok=True)
            _copy(path, scratch, shutil.copyfile)
            self.commit(scratch)
        else:
            self._link(_seen_from(self._stage, path), name)

    def outlast_retention(self, name: str) -> None:
        """Turn a link into the save itself, which the script may be about to delete for poisoned ones."""
        link, scratch = os.path.join(self._stage, name), self.scratch(name)
        if os.path.islink(link) and os.path.exists(link):
            os.makedirs(os.path.dirname(scratch), exist_ok=True)
            _copy(os.path.realpath(link), scratch, _link_or_copy)
            os.unlink(link)
            os.rename(scratch, link)

    def _link(self, target: str, name: str) -> None:
        link = os.path.join(self._stage, name)
        if os.path.islink(link) and not os.path.exists(link):
            os.unlink(link)
        with contextlib.suppress(FileExistsError):  # the step has a checkpoint already
            os.symlink(target, link)

    def scratch(self, name: str, suffix: str = "") -> str:
        """Where all ranks write an ordered save. `suffix` keeps it apart from another of the same name."""
        return os.path.join(self._ordered, f"{_UNFINISHED}{os.environ.get('CAMPAIGN_ATTEMPT')}{suffix}", name)

    def commit(self, scratch: str) -> None:
        place = os.path.join(self._ordered, os.path.basename(scratch))
        if not os.path.lexists(place):
            os.rename(scratch, place)
        shutil.rmtree(os.path.dirname(scratch), ignore_errors=True)

    def discard_unfinished(self) -> None:
        try:
            for name in os.listdir(self._ordered):
                if name.startswith(_UNFINISHED):
                    shutil.rmtree(os.path.join(self._ordered, name))
        except FileNotFoundError as error:
            debug(f"No unfinished save is left: {error}")
        except OSError as error:
            say(f"An unfinished save stays in {self._ordered}: {error}")


def is_adapters_checkpoint(path: str) -> bool:
    """Whether it is one of the stage's ordered saves, or its link to a save of the script's own."""
    stage = os.environ["CAMPAIGN_CHECKPOINTS"]
    is_link = os.path.islink(path) and is_within(os.path.dirname(path), stage)
    return is_link or is_within(path, os.path.join(stage, ORDERED))


def _seen_from(folder: str, path: str) -> str:
    """Relative where both lie in the run directory, which may be moved or copied."""
    run, real = os.environ.get("CAMPAIGN_DIR"), os.path.realpath(path)
    is_inside = run and is_within(folder, run) and is_within(real, run)
    return os.path.relpath(real, os.path.realpath(folder)) if is_inside else real


def _is_spelled_out(path: str) -> bool:
    """Whether the user has written this checkpoint's name, where the script might only have searched."""
    texts = [*sys.argv, *(value for name, value in os.environ.items() if not name.startswith("CAMPAIGN_"))]
    configs = [word for word in sys.argv[1:] if word.endswith((".yaml", ".yml", ".toml", ".json"))]
    for file in (getattr(sys.modules["__main__"], "__file__", None) or "", *configs):
        if os.path.isfile(file):
            with open(file, errors="replace") as source:
                texts.append(source.read(1 << 20))
    name = re.compile(re.escape(os.path.basename(os.path.normpath(path))) + r"(?!\d)")
    return any(map(name.search, texts))


def is_overwritten(path: str) -> bool:
    """A name without a number, such as `last.ckpt`, is used again, so a link to it would not hold."""
    return not any(letter.isdigit() for letter in os.path.basename(os.path.normpath(path)))


def _copy(source: str, target: str, copy_file: Callable[[str, str], object]) -> None:
    if os.path.isdir(source):
        shutil.copytree(source, target, copy_function=copy_file, dirs_exist_ok=True)
    else:
        copy_file(source, target)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError as error:
        debug(f"Copying {source}, since it cannot be linked: {error}")
        shutil.copy2(source, target)
