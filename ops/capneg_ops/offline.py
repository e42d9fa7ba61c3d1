"""Decide from files, with no servers, as `capneg check` and `capneg matrix` do."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Final, TypeVar

from capneg import engine
from capneg._clock import now_millis
from capneg._readers import load_as
from capneg_schemas.decision import Decision
from capneg_schemas.documents import Descriptor, Exact, Moment, Policy, Request, Rule, convert
from capneg_schemas.errors import InvalidInput

_SUFFIXES: Final = (".json", ".jsonl", ".toml", ".yaml", ".yml")

T = TypeVar("T")


class OfflineBroker:
    """Decides as on the date `at` or else now, and with a `skill` as for an exchange.

    With `verified`, it decides as if a probe had found every claim true.
    """

    def __init__(
        self,
        policy: Policy | None,
        requester_labels: dict[str, str],
        provider_labels: dict[str, str],
        read_provider: Callable[..., Descriptor],
        *,
        at: str | None,
        skill: str | None,
        verified: bool = False,
    ) -> None:
        self.labels: Mapping[str, Mapping[str, str]] = {}
        """Those of single agents, which add to their side's."""
        self._is_verified = verified
        self._policy = policy
        self._requester_labels = requester_labels
        self._provider_labels = provider_labels
        self._read_provider = read_provider
        self._tools: list[object] = []
        self._now: int = now_millis() // 1000 if at is None else convert(at, Moment, "--at")
        self._exchange_context = (
            None if skill is None else engine.ExchangeContext(convert(skill, Exact, "--skill"))
        )

    def request(self, path: str | os.PathLike[str]) -> Request:
        return engine.expand(load_as(path, Request), self._policy, os.fspath(path))

    def provider(self, path: str | os.PathLike[str]) -> Descriptor:
        self._tools = []
        offer = self._read_provider(path, on_tools=self._tools.extend)
        return engine.expand(offer, self._policy, os.fspath(path))

    def check_fit(self, request: Request, offer: Descriptor, source: str) -> None:
        """Raise `InvalidInput` if the provider that was read last is an MCP server, and a rule
        names an argument that its tools lack."""
        rules = self._rules(request, offer).matching if self._tools else ()
        stated: list[tuple[Request | Rule, str]] = [(r, f"rule {r.name!r}") for r in rules]
        for terms, where in [(request, source), *stated]:
            if self._tools and (terms.arguments or terms.budgets or terms.confirm):
                from capneg._gateway import own_schema, refuse_misfits

                tools = (each for each in self._tools if isinstance(each, dict))
                refuse_misfits(terms, {str(t.get("name")): own_schema(t) for t in tools}, where)

    def decide(self, request: Request, offer: Descriptor) -> Decision:
        request = engine.following(request, offer) if self._exchange_context else request
        verdict = engine.judge(request, offer, self._rules(request, offer), self._now)
        return verdict.at(self._now).decision

    def survey(self, request: Request, offer: Descriptor, decision: Decision) -> list[engine.Row]:
        request = engine.following(request, offer) if self._exchange_context else request
        return engine.survey(request, offer, self._rules(request, offer), self._now, decision)

    def _rules(self, request: Request, offer: Descriptor) -> engine.Rules:
        requester, provider = (
            engine.Party(name, {**of_side, **self.labels.get(name, {})})
            for name, of_side in (
                (request.agent, self._requester_labels),
                (offer.agent, self._provider_labels),
            )
        )
        return engine.Rules(
            self._policy,
            requester,
            provider,
            exchange_context=self._exchange_context,
            verified=engine.assume_verified(offer) if self._is_verified else None,
        )


def read_documents(
    where: str, skipped: Collection[Path], read: Callable[[Path], T], faults: list[InvalidInput]
) -> dict[str, T]:
    """The documents of a folder or one file. Faults are collected, so that one run names all."""
    documents = {}
    for name, path in _files(where, skipped).items():
        try:
            documents[name] = read(path)
        except InvalidInput as fault:
            faults.append(fault)
    return documents


def _files(where: str, skipped: Collection[Path]) -> dict[str, Path]:
    if not os.path.isdir(where):  # noqa: PTH112 - a Path would take "" for this folder
        return {Path(where).name: Path(where)}
    found = {}
    for path in _beneath(Path(where)):
        if path.suffix.lower() not in _SUFFIXES and "token" not in path.name.lower():
            import logging  # Only for a warning: `check` starts without it.

            logging.getLogger("capneg").warning("%s: skipped, as its suffix is not known", path)
        elif path.resolve() not in skipped:
            found[str(path.relative_to(where))] = path
    if not found:
        # An empty matrix has no refusal, and would pass in CI.
        raise InvalidInput(f"has no file that ends in {', '.join(_SUFFIXES)}", source=where)
    return found


def _beneath(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if (real := folder.resolve()) in above:
        return
    for path in sorted(folder.iterdir()):
        if path.name == ".well-known" or not path.name.startswith("."):
            yield from _beneath(path, (*above, real)) if path.is_dir() else [path]
