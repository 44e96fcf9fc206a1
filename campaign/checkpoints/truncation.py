"""Damage that shows in a checkpoint's files without any earlier checksum. Nothing is unpickled."""

import json
import logging
import pickletools
import re
from pathlib import Path
from typing import BinaryIO

from campaign.artifacts.checksums import COMPLETE, file_names
from campaign.base.files import is_file
from campaign.base.storage import retrying
from campaign.checkpoints.nan_scan import read_header

_NEVER_EMPTY = {".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".npy", ".npz", ".pkl", ".json"}
_ARCHIVES = {".pt", ".pth", ".ckpt", ".bin", ".npz", ".pkl"}
_ZIP_END_BYTES = 22
_LONGEST_ZIP_COMMENT = 65535
_LARGEST_PARSED = 64 << 20  # bytes of JSON or of a pickle
_HEADS = {
    "zip": re.compile(b"PK\x03\x04"),
    "safetensors": re.compile(rb".{4}\x00{4}\{", re.DOTALL),
    "pickle": re.compile(rb"\x80[\x02-\x05][(\]}c\x8a\x95]"),
    "JSON": re.compile(rb'(\{\s*"|\[)[\s!-~]*\Z'),
}

log = logging.getLogger(__name__)


@retrying
def visible_damage(checkpoint: Path, previous: Path | None) -> str | None:
    """A file that is empty or cut short, if any. `previous` shows which files should not be empty."""
    for name in file_names(checkpoint):
        file = checkpoint / name
        size = file.stat().st_size
        if size == 0 and name != COMPLETE:
            namesake = previous / name if previous else None
            was_full = namesake is not None and is_file(namesake) and namesake.stat().st_size > 0
            if was_full or file.suffix in _NEVER_EMPTY or file.name == ".metadata":
                return f"{file.name} is empty"
        elif (kind := _format_with_length(file)) and _cut_short(file, kind, size):
            return f"{file.name} is cut short"
    return None


def states_its_length(file: Path) -> bool:
    """Whether `visible_damage` can tell if it is cut short."""
    return _format_with_length(file) is not None


def _format_with_length(file: Path) -> str | None:
    """`zip` or `safetensors`, if both its suffix and its first bytes say so."""
    if file.suffix not in _ARCHIVES and file.suffix != ".safetensors":
        return None
    kind = _format_of(file)
    return kind if kind == "zip" or (kind, file.suffix) == ("safetensors", ".safetensors") else None


def _has_zip_directory(stream: BinaryIO, size: int) -> bool:
    """`zipfile.is_zipfile` would take a read error for a missing one."""
    stream.seek(max(0, size - _ZIP_END_BYTES - _LONGEST_ZIP_COMMENT))
    tail = stream.read()
    return 0 <= tail.rfind(b"PK\x05\x06") <= len(tail) - _ZIP_END_BYTES


def _cut_short(file: Path, kind: str, size: int) -> bool:
    with open(file, "rb") as stream:
        return not _reaches_its_end(stream, kind, size)


def _format_of(file: Path) -> str | None:
    """By its first bytes, as a script may give it any name. None if they do not show where it ends."""
    with open(file, "rb") as stream:
        head = stream.read(32)
    kind = next((kind for kind, start in _HEADS.items() if start.match(head)), None)
    return None if kind in ("pickle", "JSON") and file.stat().st_size > _LARGEST_PARSED else kind


def shows_its_end(file: Path) -> bool:
    """Whether `plain_damage` can tell if it is cut short."""
    kind = _format_of(file)
    if kind == "pickle":  # torch's old format has its tensors after the pickle
        with open(file, "rb") as stream:
            stream.seek(-1, 2)
            return stream.read() == b"."
    return kind is not None


@retrying
def plain_damage(file: Path, earlier: Path | None) -> str | None:
    """For a file of a save in no layout, which may be written in place. `earlier` is its predecessor."""
    size, kind = file.stat().st_size, _format_of(file)
    had_bytes = earlier is not None and is_file(earlier) and earlier.stat().st_size > 0
    if size == 0:
        return f"{file.name} is empty" if had_bytes or file.suffix in _NEVER_EMPTY else None
    if kind is None:
        before = _format_of(earlier) if earlier and had_bytes and size <= _LARGEST_PARSED else None
        return f"{file.name} is no {before} file, as the one before was" if before else None
    return f"{file.name} is cut short" if _cut_short(file, kind, size) else None


def _reaches_its_end(stream: BinaryIO, kind: str, size: int) -> bool:
    if kind == "zip":
        return _has_zip_directory(stream, size)
    try:
        if kind == "safetensors":
            start, tensors = read_header(stream)
            return size >= start + max((end for _, _, end in tensors.values()), default=0)
        if kind == "pickle":  # this only lists the opcodes, and runs none
            return any(opcode.name == "STOP" for opcode, _, _ in pickletools.genops(stream))
        text = stream.read()
        if text.count(b"{") + text.count(b"[") > text.count(b"}") + text.count(b"]"):
            json.loads(text)  # the brackets may stand inside a string
    except ValueError as error:
        log.debug("Not a whole %s file: %s", kind, error)
        return False
    return True
