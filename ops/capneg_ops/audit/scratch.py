"""Working tables on disk, so that memory does not grow with the audit."""

import contextlib
import sqlite3
from collections.abc import Iterator

from capneg_schemas.errors import Unavailable


@contextlib.contextmanager
def scratch(schema: str) -> Iterator[sqlite3.Connection]:
    # With no name, SQLite keeps a small cache in memory and the rest in a file that it unlinks.
    with contextlib.closing(sqlite3.connect("")) as database:
        try:
            database.executescript(f"PRAGMA journal_mode = OFF; {schema}")
            yield database
        except sqlite3.OperationalError as error:
            problem = f"cannot use a temporary file: {error}; TMPDIR says where it goes"
            raise Unavailable(problem, code="no_scratch_space") from None
