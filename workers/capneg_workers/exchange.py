"""What a tool grant rests on when a serving agent gets it for its caller's grant."""

from collections.abc import Sequence

from capneg.engine import Errand
from capneg_schemas.errors import Denied, InvalidInput
from capneg_schemas.records import Ancestor, DecisionRecord, Hold, Holds
from capneg_workers.delegation import holders_of
from capneg_workers.registry import Registry


def skill_served(parent: DecisionRecord, named: str | None) -> str:
    skills = parent.decision.agreed.skills if parent.decision.agreed else ()
    if named is None and len(skills) != 1:
        problem = f"the grant has {len(skills)} skills: name the one that is being served"
        raise InvalidInput(problem if skills else "the grant has no skill to serve", field="skill")
    if named is not None and named not in skills:
        raise Denied(f"the grant does not cover skill {named[:200]!r}", code="not_granted")
    return named or skills[0]


async def errand_of(
    skill: str | None, ancestors: Sequence[Ancestor], registry: Registry
) -> Errand | None:
    return None if skill is None else Errand(skill, await holders_of(ancestors, registry))


def block_on_callers(holds: Holds, errand: Errand | None, provider: str) -> Hold | None:
    """A caller that is blocked from a tool server does not reach it through another agent.

    One that is suspended loses its grant, and with it all that was exchanged for that.
    """
    found = (holds.on(caller.name, provider) for caller in (errand.callers if errand else ()))
    return next((hold for hold in found if hold and hold.provider), None)
