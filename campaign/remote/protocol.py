"""What is asked of a site, and what it answers. Both are plain JSON."""

import hashlib
import json
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, ValidationError, model_validator

import campaign
from campaign.base.disk import Record
from campaign.base.errors import BadInput
from campaign.remote.config import Strict, describe_errors

VERSION = 1
LARGEST_REQUEST = 10_000_000  # bytes: Globus Compute's limit on one submission

Action = Literal["run", "status", "stop", "repair", "branch"]

_EVERYWHERE = {"version", "action", "key", "file", "dir", "name", "workdir", "profile", "set", "brief"}
_ONLY_FOR = {
    "run": {"files", "update", "landed", "input"},
    "branch": {"artifact", "like", "branch", "landed", "input"},
    "stop": {"stages", "now"},
}


def _plain(text: str) -> str:
    if "\0" in text or not text.strip():
        raise ValueError("must be neither blank nor hold a NUL")
    return text


Text = Annotated[str, Field(max_length=4096), AfterValidator(_plain)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_-]*$", max_length=200)]


class SentFile(Strict):
    data: str  # zlib, then base64
    executable: bool = False


class Place(Strict):
    """A path in a collection, as Flows spell one."""

    id: Text
    path: Text


class Request(Strict):
    """One request to a site. Keys that its action does not take, or lacks, are refused."""

    version: int
    action: Action
    key: Text | None = None
    brief: bool = False  # leave the full status out of the reply

    file: Text | None = None  # a path on the site, or one of `files`
    dir: Text | None = None
    name: Name | None = None  # of a campaign in the work directory
    workdir: Text | None = None
    profile: Text | None = None
    set: list[Annotated[str, AfterValidator(_plain)]] = Field(default=[])

    files: dict[str, SentFile] | None = None
    update: bool = False
    landed: Place | None = None  # what a Flow has just transferred
    input: Text | None = None  # that it becomes: STAGE.NAME for a run, NAME for a branch

    artifact: Text | None = None
    like: Text | None = None
    branch: Text | None = None  # the new stage's name

    stages: list[Text] = Field(default=[])
    now: bool = False

    @model_validator(mode="after")
    def _fits_its_action(self) -> Self:
        given = self.model_dump(exclude_defaults=True).keys()
        if stray := sorted(given - _EVERYWHERE - _ONLY_FOR.get(self.action, set())):
            raise ValueError(f"{self.action} takes no {', '.join(stray)}")
        needed = {"run": ["key", "file"], "stop": ["key"], "branch": ["key", "like", "branch"]}
        wanted = needed.get(self.action, [])
        if self.files is not None:
            wanted.append("name")
        if missing := [name for name in wanted if name not in given]:
            raise ValueError(f"{self.action} needs {', '.join(missing)}")
        if self.action == "branch" and (self.artifact is None) == (self.landed is None):
            raise ValueError("branch needs either artifact or landed")
        if self.action == "run" and self.input and not (self.landed and "." in self.input):
            raise ValueError("input is STAGE.NAME, and goes with landed")
        if self.files is not None and self.file not in self.files:
            raise ValueError("file has to be one of files")
        return self

    @property
    def changes_something(self) -> bool:
        """The others can be repeated at any time, so they are not remembered."""
        return self.action in ("run", "stop", "branch")

    def digest(self) -> str:
        content = self.model_dump(exclude_defaults=True, exclude={"key", "brief"})
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def decode(raw: bytes) -> Record:
    if len(raw) > LARGEST_REQUEST:
        raise BadInput(f"the request is larger than {LARGEST_REQUEST // 1_000_000} MB")
    try:
        message = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"the request is not one JSON value: {error}") from None
    if not isinstance(message, dict):
        raise BadInput('the request has to be a JSON object, such as {"version": 1, "action": "status"}')
    return message


def validate(message: Record) -> Request:
    version = message.get("version")
    if type(version) is not int:
        raise BadInput(f"the request needs a version: {VERSION}")
    if version != VERSION:
        behind = "on the site" if version > VERSION else "where the request was made"
        raise BadInput(
            f"the request has version {version}, and the site's campaign {campaign.__version__} "
            f"speaks version {VERSION}: upgrade parsl-campaign {behind}"
        )
    try:
        return Request.model_validate(message)
    except ValidationError as error:
        raise BadInput(f"bad request to campaign {campaign.__version__}: {describe_errors(error)}") from None


def reply(error: str | None = None, code: int = 0, **fields: Any) -> Record:
    """`code` is the exit code of `remote handle`."""
    return {"version": VERSION, "ok": error is None, "code": code, "error": error, **fields}
