"""Reads globus.yaml, which holds the user's names for Globus endpoints and collections."""

import logging
import os
import re
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
)
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from campaign.base.errors import BadInput
from campaign.spec.inputs import split_globus

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)

log = logging.getLogger(__name__)


def _uuid(text: str) -> str:
    if not _UUID.fullmatch(text):
        raise ValueError("expected a UUID")
    return text.lower()


def _absolute(text: str) -> str:
    if not text.startswith(("/", "~")):
        raise ValueError("expected an absolute path")
    return text


def _bare_id(entry: Any) -> Any:
    return {"id": entry} if isinstance(entry, str) else entry


Uuid = Annotated[str, AfterValidator(_uuid)]
Absolute = Annotated[str, AfterValidator(_absolute)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)


def describe_errors(error: ValidationError) -> str:
    """Where and what, but never the value, which may be a secret in the wrong place."""
    lines = []
    for found in error.errors()[:8]:
        where, what = ".".join(map(str, found["loc"])), found["msg"].removeprefix("Value error, ")
        if found["type"] == "extra_forbidden":
            what = "there is no such key"
        lines.append(f"{where}: {what}" if where else what)
    return "; ".join(lines)


class Endpoint(Strict):
    """A Globus Compute endpoint, and how to run `campaign` behind it."""

    id: Uuid
    campaign: str | Annotated[list[str], Field(min_length=1)] = "campaign"  # the site's executable
    workdir: Absolute | None = None  # where the site keeps the campaigns that are sent to it
    function: Uuid | None = None  # for an endpoint with an allow-list
    user_endpoint_config: dict[str, JsonValue] = {}


class Collection(Strict):
    """A Globus Transfer collection, and where it lies on this machine."""

    id: Uuid
    root: Absolute | None = None  # the folder of this machine that the collection shows as `base`
    base: Absolute = "/"

    @property
    def folder(self) -> Path | None:
        return Path(self.root).expanduser().resolve() if self.root else None


class Config(Strict):
    """Resolves names to ids, and translates between this machine's paths and a collection's."""

    endpoints: dict[str, Annotated[Endpoint, BeforeValidator(_bare_id)]] = {}
    collections: dict[str, Annotated[Collection, BeforeValidator(_bare_id)]] = {}

    def endpoint(self, typed: str | None) -> Endpoint:
        """By name or by id; the only one, if none is named."""
        if typed is None and len(self.endpoints) == 1:
            return next(iter(self.endpoints.values()))
        if typed is None:
            raise BadInput(f"say which endpoint with --endpoint: {_choices(self.endpoints)}")
        if typed in self.endpoints:
            return self.endpoints[typed]
        if not _UUID.fullmatch(typed):
            raise BadInput(f"there is no endpoint {typed}: {_choices(self.endpoints)}")
        return next((old for old in self.endpoints.values() if old.id == typed.lower()), Endpoint(id=typed))

    def collection_id(self, typed: str) -> str:
        if typed in self.collections:
            return self.collections[typed].id
        if not _UUID.fullmatch(typed):
            raise BadInput(f"there is no collection {typed}: {_choices(self.collections)}")
        return typed.lower()

    def locate(self, location: str) -> tuple[str, str]:
        """`COLLECTION/PATH` as the collection's id and the path in it."""
        try:
            collection, path = split_globus(location)
        except ValueError as error:
            raise BadInput(str(error)) from None
        return self.collection_id(collection), path

    def address(self, path: Path) -> tuple[str, str]:
        """A path of this machine as Globus sees it, through the nearest collection that holds it."""
        path = path.resolve()
        holders = {
            c.folder: c for c in self.collections.values() if c.folder and path.is_relative_to(c.folder)
        }
        if not holders:
            raise BadInput(
                f"no collection holds {path}: add this site's collection, with its `root`, to {config_path()}"
            )
        root = max(holders, key=lambda folder: len(folder.parts))
        return holders[root].id, str(PurePosixPath(holders[root].base, path.relative_to(root)))

    def local_path(self, location: str) -> Path:
        """Where `COLLECTION/PATH` lies on this machine."""
        collection, path = self.locate(location)
        for known in self.collections.values():
            if known.id == collection and known.folder and PurePosixPath(path).is_relative_to(known.base):
                return known.folder / PurePosixPath(path).relative_to(known.base)
        raise BadInput(
            f"cannot tell where globus://{location} lies: give its collection a `root` in {config_path()}"
        )


def _choices(named: dict[str, Any]) -> str:
    if named:
        return f"give a UUID or one of {', '.join(named)}, which {config_path()} names"
    return f"give a UUID, or name it in {config_path()}"


def config_path() -> Path:
    folder = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    return Path(os.environ.get("CAMPAIGN_GLOBUS_CONFIG") or folder / "campaign" / "globus.yaml")


def state_folder() -> Path:
    """What is remembered per user. It is under HOME, which all of a site's login nodes share."""
    return Path(os.environ.get("CAMPAIGN_REMOTE_STATE") or Path.home() / ".local/state/campaign/remote")


def load_config() -> Config:
    path = config_path()
    try:
        return Config.model_validate(YAML(typ="safe", pure=True).load(path.read_bytes()) or {})
    except FileNotFoundError:
        log.debug("There is no %s.", path)
        return Config()
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise BadInput(f"{path}{f':{mark.line + 1}' if mark else ''}: this is not valid YAML") from None
    except ValidationError as error:
        raise BadInput(f"{path}: {describe_errors(error)}") from None
