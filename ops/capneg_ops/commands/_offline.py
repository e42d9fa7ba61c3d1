"""Decide with no servers, as `check` and `matrix` do."""

import os
from argparse import Namespace

from capneg import engine
from capneg._clock import now_millis
from capneg._readers import load_as
from capneg_ops.commands import _inputs, _providers
from capneg_schemas.convert import convert
from capneg_schemas.decision import Decision
from capneg_schemas.documents import Descriptor, Request
from capneg_schemas.fields import Exact, Moment


class OfflineBroker:
    """The policy, the labels, the time and the skill that the flags give."""

    def __init__(self, arguments: Namespace) -> None:
        self._arguments = arguments
        self._policy = _inputs.policy(arguments)
        self._requester_labels = _inputs.labels(arguments.requester_label, "--requester-label")
        self._provider_labels = _inputs.labels(arguments.provider_label, "--provider-label")
        at = arguments.at
        self._now: int = now_millis() // 1000 if at is None else convert(at, Moment, "--at")
        skill = arguments.skill
        self._errand = None if skill is None else engine.Errand(convert(skill, Exact, "--skill"))

    def request(self, path: str | os.PathLike[str]) -> Request:
        return engine.expand(load_as(path, Request), self._policy, os.fspath(path))

    def provider(self, path: str | os.PathLike[str]) -> Descriptor:
        offer = _providers.provider(self._arguments, path)
        return engine.expand(offer, self._policy, os.fspath(path))

    def decide(self, request: Request, offer: Descriptor) -> Decision:
        request = engine.following(request, offer) if self._errand else request
        verdict = engine.judge(request, offer, self._rules(request, offer), self._now)
        return verdict.at(self._now).decision

    def survey(self, request: Request, offer: Descriptor, decision: Decision) -> list[engine.Row]:
        request = engine.following(request, offer) if self._errand else request
        return engine.survey(request, offer, self._rules(request, offer), self._now, decision)

    def _rules(self, request: Request, offer: Descriptor) -> engine.Rules:
        requester = engine.Party(request.agent, self._requester_labels)
        provider = engine.Party(offer.agent, self._provider_labels)
        return engine.Rules(self._policy, requester, provider, errand=self._errand)
