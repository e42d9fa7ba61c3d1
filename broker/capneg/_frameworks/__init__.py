"""What the adapters of the agent frameworks share.

`enforcer` holds a framework's own tools to a grant, and `remote` offers a grant's tools to a
framework. Neither imports one.
"""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Around the imports of a framework."""
    try:
        yield
    except ImportError as error:
        problem = f"{error}. This adapter needs an extra: pip install 'capneg[{extra}]'"
        raise ImportError(problem, name=error.name) from error
