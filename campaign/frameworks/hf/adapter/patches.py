"""Changes attributes of the trainer's objects for a while, and puts them back."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

_ABSENT = object()


@contextlib.contextmanager
def replaced(target: Any, **values: Any) -> Iterator[None]:
    """Sets them on the instance, so a subclass's own methods are covered too. Those it lacks are left out."""
    before = {name: vars(target).get(name, _ABSENT) for name in values if hasattr(target, name)}
    vars(target).update({name: values[name] for name in before})
    try:
        yield
    finally:
        for name, value in before.items():
            if value is _ABSENT:
                vars(target).pop(name, None)
            else:
                vars(target)[name] = value


def wrapped(target: Any, name: str, wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Calls of the method go to `wrapper`, which gets the method as its first argument."""
    method = getattr(target, name)
    return replaced(target, **{name: functools.wraps(method)(functools.partial(wrapper, method))})


def do_nothing(*args: Any, **kwargs: Any) -> None:
    return None
