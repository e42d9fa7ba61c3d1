"""Annotations that say what a served function does with a parameter.

They are enforced from the annotations. Where msgspec makes the schema, they also show in it.
"""

from typing import Final

from msgspec import Meta

KEYWORDS: Final = {"read": "x-capneg-read", "write": "x-capneg-write", "text": "x-capneg-text"}

READ: Final = Meta(extra_json_schema={KEYWORDS["read"]: True})
"""`Annotated[str, capneg.READ]`: a path that the function reads."""
WRITE: Final = Meta(extra_json_schema={KEYWORDS["write"]: True})
"""A path that the function writes. It does not imply `READ`."""
TEXT: Final = Meta(extra_json_schema={KEYWORDS["text"]: True})
"""Not a path to check, although its name or its type suggests one."""
