"""A user's request and policy, for deciding with no broker, as `mcp wrap` and the hook do."""

import os
from typing import Final, NamedTuple

from capneg._readers import load_as
from capneg.engine import Party, Rules, expand
from capneg_schemas.documents import Match, Policy, Request
from capneg_schemas.errors import InvalidInput

_REQUESTER: Final = "client"
"""For a request that names no agent."""

Labels = tuple[dict[str, str], dict[str, str]]
"""Those of the requester and of the provider, as no enrolment gives them any."""


class LocalDocuments(NamedTuple):
    request: Request
    policy: Policy | None
    labels: Labels
    own_limits: tuple[str, ...] = ()
    """Those that the request states itself, and not through a profile of the policy's."""

    def rules(self, provider: str, unapproved: frozenset[str] = frozenset()) -> Rules:
        parties = Party(self.request.agent, self.labels[0]), Party(provider, self.labels[1])
        return Rules(self.policy, *parties, unapproved=unapproved)


def read_local_documents(
    request: str | os.PathLike[str],
    policy: str | os.PathLike[str] | None,
    labels: Labels,
    *,
    is_named: bool,
) -> LocalDocuments:
    """`is_named` says that the provider's name does not come from the provider."""
    checked = load_as(policy, Policy) if policy else None
    for rule in checked.rules if checked else ():
        if problem := _unanswered(rule.match, labels, is_named):
            problem = f"the rule {rule.name!r} matches on {problem}"
            raise InvalidInput(problem, source=str(policy), code="usage")
    asking = load_as(request, Request, agent=_REQUESTER)
    return LocalDocuments(expand(asking, checked, str(request)), checked, labels, (*asking.limits,))


def _unanswered(match: Match, labels: Labels, is_named: bool) -> str | None:
    """What the user has yet to say, without which the rule's denials could go unapplied."""
    if "*" not in match.provider and not is_named:
        return "the provider, and a server would choose its rules: name it with --agent"
    if match.requester_labels and not labels[0]:
        return "the requester's labels: give them with --requester-label"
    if match.provider_labels and not labels[1]:
        return "the provider's labels: give them with --provider-label"
    return None
