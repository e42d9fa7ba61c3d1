"""Where the hook finds what binds the agent."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Final

from capneg._paths import Protected
from capneg_schemas.errors import InvalidInput

DEFAULT_REQUEST: Final = ".capneg/hook.yaml"

_TOKEN_START: Final = "eyJ"


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Every path is absolute. `grant` and `creds` may each be their file's content instead."""

    request: str | None = None
    policy: str | None = None
    labels: tuple[dict[str, str], dict[str, str]] = ({}, {})
    binding: str | None = None
    secret_key: str | None = field(default=None, repr=False)
    secret_key_file: str | None = None
    grant: str | None = None
    jwks: str | None = None
    creds: str | None = field(default=None, repr=False)
    key: str | None = None
    subagents: str | None = None
    maps: str | None = None
    no_files: tuple[str, ...] = ()
    project: str | None = None
    broker_seconds: float = 5.0

    def __post_init__(self) -> None:
        if sum(map(bool, (self.request, self.binding, self.grant))) != 1:
            problem = (
                f"write the project's request in {DEFAULT_REQUEST}, or give either --request "
                "(CAPNEG_REQUEST), --binding (CAPNEG_BINDING) or --grant (CAPNEG_GRANT)"
            )
        elif self.policy and not self.request:
            problem = "--policy goes only with a request"
        elif self.binding and not self.secret_key:
            problem = "a binding needs its key: give --secret-key-file (CAPNEG_SECRET_KEY_FILE)"
        elif self.grant and not (self.jwks or self.creds):
            problem = "a grant needs --creds (CAPNEG_CREDS) or --jwks (CAPNEG_JWKS)"
        else:
            return
        raise InvalidInput(problem, code="usage")

    def protected(self, cwd: str | None) -> Protected:
        folders = _files(self.subagents, self.maps)
        # Each file in them may be a link to somewhere else.
        inside = [str(path) for folder in folders for path in Path(folder).glob("*")]
        named = self.request, self.policy, self.binding, self.grant, self.jwks
        own = [*_files(*named), *folders, *inside]
        secret = _files(self.secret_key_file, self.creds, self.key)
        return Protected(own, secret, cwd, has_shell=True)


def is_content(value: str) -> bool:
    """Whether a setting is a token or credentials, and not the path of a file that has them."""
    return value.lstrip().startswith((_TOKEN_START, "{"))


def _files(*values: str | None) -> list[str]:
    return [value for value in values if value and not is_content(value)]
