"""Assigns to transformers' classes, and undoes that. No other code does either."""

import functools
from collections.abc import Callable
from typing import Any

import transformers
from packaging.version import Version

Method = Callable[..., Any]

_OLDEST_RELEASE = "5.27.1"
_ABSENT = object()
_NEVER_RETIRED: set[Method] = set()
_current: "Changes | None" = None


def current() -> "Changes | None":
    """The changes in force, or `None` while the patch is off."""
    return _current


def never_retired(wrapper: Method) -> Method:
    """Marks a wrapper that still acts after the patch is off, for a caller that already holds it."""
    _NEVER_RETIRED.add(wrapper)
    return wrapper


def _unsupported(fault: str) -> RuntimeError:
    return RuntimeError(
        f"transformers {transformers.__version__} {fault}. adaroll is made for {_OLDEST_RELEASE}: "
        f"pip install transformers=={_OLDEST_RELEASE}"
    )


class Changes:
    """All that one turning on of the patch has assigned. Its wrappers take effect together, and retire together."""

    def __init__(self) -> None:
        if Version(transformers.__version__) < Version(_OLDEST_RELEASE):
            raise _unsupported("is too old")
        self._assigned: list[tuple[type, str, Any, Any]] = []  # class, attribute, what it held, what it holds now

    def add(self, owner: type, wrappers: dict[str, Method], additions: dict[str, Any]) -> None:
        for name, wrapper in wrappers.items():
            if not callable(original := getattr(owner, name, None)):
                raise _unsupported(f"has no {owner.__name__}.{name}")
            self._assign(owner, name, self._wrapped(original, wrapper))
        for name, value in additions.items():
            if not hasattr(owner, name):
                self._assign(owner, name, value)

    def turn_on(self) -> None:
        global _current
        _current = self

    def undo(self) -> None:
        """Where another library has wrapped one of our methods since, ours stays inside it, without effect."""
        global _current
        _current = None
        for owner, name, before, ours in reversed(self._assigned):
            if vars(owner).get(name, _ABSENT) is not ours:
                continue
            if before is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, before)

    def _assign(self, owner: type, name: str, value: Any) -> None:
        self._assigned.append((owner, name, vars(owner).get(name, _ABSENT), value))
        setattr(owner, name, value)

    def _wrapped(self, original: Method, wrapper: Method) -> Method:
        @functools.wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            if _current is self or wrapper in _NEVER_RETIRED:
                return wrapper(original, *args, **kwargs)
            return original(*args, **kwargs)

        return method
