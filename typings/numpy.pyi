"""NumPy as mypy sees it here. With NumPy's own overloads, one line of nested indexing takes mypy minutes.

An array is still a type of its own, so a tensor or a list in its place is an error. What it computes is unchecked.
"""

from typing import Any

def __getattr__(name: str) -> Any: ...

class ndarray:
    def __getattr__(self, name: str) -> Any: ...
    def __len__(self) -> int: ...
    def _operation(self, *operands: Any) -> Any: ...

    __getitem__ = __setitem__ = __iter__ = __contains__ = __neg__ = __invert__ = _operation
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __and__ = __rand__ = __or__ = __lshift__ = _operation
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __floordiv__ = __pow__ = _operation
