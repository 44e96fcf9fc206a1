"""What every mapping of keys in a campaign file has in common."""

from typing import Any, ClassVar

from pydantic import Field, model_validator

from campaign.spec.model import Model
from campaign.spec.tree import is_blank, is_null


class Written(Model):
    """A mapping of known keys, in which null asks for the default."""

    shorthand: ClassVar[str | None] = None  # the key that a lone scalar stands for
    synonyms: ClassVar[dict[str, str]] = {}
    hints: ClassVar[dict[str, str]] = {}  # for keys that people expect here

    @classmethod
    def expand(cls, scalar: Any) -> dict[str, Any] | None:
        """The mapping that a scalar in its place stands for."""
        return {cls.shorthand: scalar} if cls.shorthand else None

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if is_blank(value) or not is_null(value)}


def key(description: str, default: Any = None, alias: str | None = None) -> Any:
    return Field(default, description=description, alias=alias)
