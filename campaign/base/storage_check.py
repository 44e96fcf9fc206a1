"""Shows that a folder's file system works now."""

import logging
import os
from pathlib import Path

from campaign.base.disk import discard, scratch_name
from campaign.base.files import files_under, is_folder, names_in
from campaign.base.storage import is_full, may_pass, retrying

_SAMPLED_FILES = 4

log = logging.getLogger(__name__)


@retrying
def await_storage(folder: Path) -> None:
    """Return once a small file can be written in the folder, listed and read back.

    A folder that is full, or not ours to write in, passes if it can be listed.
    """
    trial = scratch_name(folder / "check")
    try:
        names_in(folder)
        trial.write_bytes(b"check")
        trial.read_bytes()
    except OSError as error:
        if may_pass(error) and not is_full(error):
            raise
        log.debug("Cannot write in %s: %s", folder, error)
    finally:
        discard(trial)


@retrying
def await_readable(path: Path, deep: bool = False) -> None:
    """Return once the path can be read, or is known not to exist. `deep` also tries some files inside."""
    try:
        if not is_folder(path):
            _read_first_byte(path)
        elif deep:
            for file in files_under(path)[:_SAMPLED_FILES]:
                _read_first_byte(file)
        else:
            names_in(path)
    except OSError as error:
        if may_pass(error):
            raise
        log.debug("Cannot read %s: %s", path, error)


def _read_first_byte(file: Path) -> None:
    descriptor = os.open(file, os.O_RDONLY | os.O_NONBLOCK)
    try:
        os.read(descriptor, 1)
    finally:
        os.close(descriptor)
