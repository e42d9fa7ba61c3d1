"""The file of `matrix --expect`: the agents' labels, and what each pair's outcome must be."""

from collections.abc import Collection, Sequence
from typing import Annotated, Final, Literal, NamedTuple

from msgspec import Meta

from capneg_schemas.documents import ALSO, NOT_EMPTY, Labels, Part, matches
from capneg_schemas.errors import InvalidInput

Expected = Literal["agree", "refuse"]

_Names = Annotated[tuple[str, ...], Meta(extra_json_schema={ALSO: "string"}), NOT_EMPTY]
_SIDES: Final = ("requester", "provider")


class Side(NamedTuple):
    """A file of the matrix, and the agent that it is of."""

    file: str
    agent: str

    def fits(self, patterns: Sequence[str]) -> bool:
        return any(matches(each, self.agent) or matches(each, self.file) for each in patterns)


class Pairs(Part, frozen=True):
    """Each is an agent's name, a file's name as the matrix shows it, or a pattern of either."""

    requester: _Names
    provider: _Names

    def has(self, requester: Side, provider: Side) -> bool:
        return requester.fits(self.requester) and provider.fits(self.provider)


ALL: Final = Pairs(("*",), ("*",))


class Expectations(Part, frozen=True):
    """A pair that is not listed must be refused, so a policy that opens more fails."""

    labels: dict[str, Labels] = {}
    agree: tuple[Pairs, ...] = ()
    refuse: tuple[Pairs, ...] = ()
    """These are refused even if `agree` has them too."""

    def of(self, requester: Side, provider: Side) -> Expected:
        def is_in(listed: Sequence[Pairs]) -> bool:
            return any(each.has(requester, provider) for each in listed)

        return "agree" if is_in(self.agree) and not is_in(self.refuse) else "refuse"

    def check_names(
        self, requesters: Collection[Side], providers: Collection[Side], source: str
    ) -> None:
        """A misspelt name would leave its pairs untested, or its agent without labels."""
        for name in self.labels.keys() - {side.agent for side in (*requesters, *providers)}:
            problem = "is the agent of no request and no provider"
            raise InvalidInput(problem, source=source, field=f"labels.{name}")
        for key, listed in (("agree", self.agree), ("refuse", self.refuse)):
            for place, pairs in enumerate(listed):
                for role, sides in zip(_SIDES, (requesters, providers), strict=True):
                    for pattern in getattr(pairs, role):
                        if not any(side.fits([pattern]) for side in sides):
                            problem = f"{pattern!r} is neither the agent nor the file of any {role}"
                            field = f"{key}[{place}].{role}"
                            raise InvalidInput(problem, source=source, field=field)
