"""Changes an object's attributes for a while."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any


def require(owner: Any, *names: str) -> None:
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise AttributeError(f"{type(owner).__name__} has no {', '.join(missing)}")


@contextlib.contextmanager
def replaced(owner: Any, **values: Any) -> Iterator[None]:
    """Sets these attributes on the object itself, and not on its class."""
    before = {name: vars(owner)[name] for name in values if name in vars(owner)}
    vars(owner).update(values)
    try:
        yield
    finally:
        for name in values:
            vars(owner).pop(name, None)
        vars(owner).update(before)


def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Calls go to `wrapper`, with the original before their arguments. Nothing, if there is no original."""
    if not hasattr(owner, name):
        return contextlib.nullcontext()
    return replaced(owner, **{name: functools.partial(wrapper, getattr(owner, name))})
