"""Who may operate a deployment, and how far."""

from typing import Final, Literal, get_args

from msgspec import Struct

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


ROOT: Final = Operator("root", "admin")
"""The holder of the folder's `operator.creds`."""
