"""Who may operate a deployment, and how far."""

from typing import Annotated, Final, Literal, get_args

from msgspec import Meta, Raw, Struct

from capneg_schemas.documents import AGENT_NAME
from capneg_schemas.encoding import Stored
from capneg_schemas.errors import Denied

Role = Literal["viewer", "responder", "admin"]
ROLES: Final[tuple[Role, ...]] = get_args(Role)
"""Each may do all that those before it may."""


class Operator(Struct, frozen=True):
    """`through` names a program that the operator uses, such as the dashboard."""

    name: str
    role: Role
    through: str = ""

    def has(self, role: Role) -> bool:
        return ROLES.index(self.role) >= ROLES.index(role)

    def require(self, role: Role, what: str) -> None:
        if not self.has(role):
            problem = f"{what} needs the role {role}, and {self.name} has the role {self.role}"
            raise Denied(problem, code="forbidden")


ROOT: Final = Operator("root", "admin")
"""The holder of the folder's `operator.creds`."""


class OperatorRecord(Stored, frozen=True, kw_only=True):
    """A named operator, with the public halves of its keys. Times are in Unix seconds."""

    name: str
    role: Role
    key: str
    token_key: str
    """Its dashboard token is the private half."""
    nats_user: str
    issued_at: int
    removed_at: int | None = None


class Order(Struct, frozen=True, forbid_unknown_fields=True):
    """A change that a named operator asks the controller to make. It is signed, and works once."""

    issuer: str
    operator: Annotated[str, Meta(pattern=f"^{AGENT_NAME}$(?!\\n)")]
    id: Annotated[str, Meta(pattern="^[0-9a-f]{32}$(?!\\n)")]
    time: Annotated[int, Meta(ge=0, le=1 << 40)]
    action: Annotated[str, Meta(max_length=64)]
    arguments: Raw


def from_operator(name: str, nats_user: str) -> str:
    """The prefix of all that it may publish. With the user in it, the credentials that a rotation
    has replaced cannot pass for the new ones, nor hear their replies."""
    return f"capneg.v1.from-operator.{name}.{nats_user}"


def to_operator(name: str, nats_user: str) -> str:
    return f"capneg.v1.to-operator.{name}.{nats_user}"
