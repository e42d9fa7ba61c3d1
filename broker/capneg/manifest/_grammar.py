"""What may be written as a tool or as a pattern. All that the format's first users wrote passes."""

import re
from collections.abc import Mapping
from typing import Final

from capneg.manifest._errors import ManifestError
from capneg.manifest._values import Checks, quote
from capneg_schemas.convert import MAX_DOCUMENT_SIZE
from capneg_schemas.scalars import MAX_TEXT_LENGTH, to_text
from capneg_schemas.scopes.braces import expand
from capneg_schemas.scopes.patterns import parse

MODES: Final = ("read", "write", "forbid")

_TOOL: Final = re.compile(r"\w[\w./-]*(:[\w.-]+)?")
_PLAIN_GLOB: Final = re.compile(r"[\w./*?{}\[\]!(),-]+", re.ASCII)
_CHECK: Final = Checks(ManifestError)


def is_valid_tool_token(token: str) -> bool:
    """Whether the text is NAME or NAME:QUALIFIER."""
    return isinstance(token, str) and len(token) <= MAX_TEXT_LENGTH and bool(_TOOL.fullmatch(token))


def is_valid_path_glob(pattern: str) -> bool:
    """Whether a manifest may hold the pattern. It may still cover nothing, as a relative one."""
    try:
        checked_patterns([pattern], "pattern")
    except ManifestError:
        return False
    return not pattern.endswith("\n")


def checked_tools(value: object, field: str) -> list[str]:
    tools = _CHECK.texts(value, field)
    for tool in tools:
        if not is_valid_tool_token(_without_line_end(tool, field)):
            raise ManifestError(
                f"{field}: {quote(tool)} is neither NAME nor NAME:QUALIFIER; "
                "use letters, digits, '_', '-' and '.'"
            )
    return tools


def checked_scope(value: object, field: str) -> dict[str, list[str]]:
    scope: Mapping[str, object] = _CHECK.mapping(value, field)
    return {mode: checked_patterns(scope.get(mode, []), f"{field}.{mode}") for mode in MODES}


def checked_patterns(value: object, field: str) -> list[str]:
    patterns = _CHECK.texts(value, field)
    size = 0
    for entry in patterns:
        pattern = _without_line_end(entry, field)
        try:
            size += sum(3 + len(text) for text in expand(to_text(pattern)))
        except ValueError as error:
            raise ManifestError(f"{field}: bad pattern {quote(entry)}: {error}") from None
        if size > MAX_DOCUMENT_SIZE:
            raise _CHECK.too_large(field, f"{MAX_DOCUMENT_SIZE >> 10} KiB, with braces expanded")
        if not _PLAIN_GLOB.fullmatch(pattern):
            _check_ours(pattern.removeprefix("!"), field)
    return patterns


def _check_ours(pattern: str, field: str) -> None:
    """No older file has these characters, so a pattern with them need not be put up with."""
    try:
        parse(f"/{pattern}" if pattern.startswith("**") else pattern)
    except ValueError as error:
        raise ManifestError(f"{field}: {error}") from None


def _without_line_end(entry: str, field: str) -> str:
    if len(entry) > MAX_TEXT_LENGTH:
        raise _CHECK.too_large(field, f"{MAX_TEXT_LENGTH:,} characters in a name or a pattern")
    # Signed manifests exist with one, as their writer's check let it through.
    return entry.removesuffix("\n")
