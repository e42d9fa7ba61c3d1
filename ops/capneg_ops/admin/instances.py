"""Admit the instances of agents, renew them, and end them."""

from capneg_ops.admin.control import Control
from capneg_schemas.credentials import AgentCredentials


async def admit_instance(
    control: Control,
    agent: str,
    public_key: str,
    nats_user: str,
    *,
    trust: str,
    subject: str,
    expires_at: int,
    only_provider: str | None = None,
) -> AgentCredentials:
    """The same key is the same instance, which is then renewed.

    The caller has checked the token, and that its bearer holds both keys. The credentials have no
    `private_key` and an empty `bus.seed`, which the instance fills in.
    """
    raise NotImplementedError


async def end_instances(control: Control, agent: str, *, trust: str | None = None) -> None:
    """All of the agent's, or those that one entry admitted, with their grants and NATS users."""
    raise NotImplementedError
