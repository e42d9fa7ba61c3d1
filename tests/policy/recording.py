"""An audit made with `capneg.decide`, for the suggestion's tests that need no servers."""

from contextlib import closing

from msgspec import Raw

import capneg
from capneg_ops.policy.suggest.evidence import Evidence
from capneg_ops.policy.suggest.tighten import suggest
from capneg_schemas.documents import Descriptor, Policy, convert
from capneg_schemas.encoding import canonical, encode, plain
from capneg_schemas.records import DecisionRecord, Digests
from capneg_schemas.wire import CallRecord, Report

TIME = 1_800_000_000_000


class Recording:
    def __init__(self, policy):
        self.policy, self.evidence, self._count = policy, Evidence(), 0

    def negotiate(self, request, offer, *, labels=None, time=TIME):
        """Under the policy as it is now. Returns the record."""
        decision = capneg.decide(request, offer, self.policy, requester_labels=labels)
        stated = canonical(convert(offer, Descriptor, "descriptor"))
        self._count += 1
        name = f"{self._count:032x}"
        record = DecisionRecord(
            id=name,
            time=time,
            requester=request["agent"],
            provider=offer["agent"],
            outcome=decision.outcome,
            grant_id=decision.agreed and name,
            expires_at=time // 1000 + 60,
            requester_key="",
            requester_labels=labels or {},
            provider_labels={},
            request=Raw(encode(request)),
            digests=Digests("", stated.digest, ""),
            engine=0,
            decision=decision,
            disclosed=(),
            cached=False,
            issuer="",
            kid="",
        )
        self.evidence.add_descriptor(stated.digest, stated.json)
        self.evidence.add_record(record)
        return record

    def report(self, record, *calls, by=None, lost=0, **outcome):
        """Each call is a list of items."""
        made = tuple(
            CallRecord(TIME, record.id, record.requester, tuple(c), **outcome) for c in calls
        )
        envelope = {"v": 1, "broker": "", "nonce": "", "sent": TIME, "deadline": TIME}
        agent = by or record.provider
        self.evidence.add_report(Report(key="", calls=made, lost=lost, agent=agent, **envelope))

    def suggest(self, **options):
        with closing(self.evidence):
            policy, pairs = suggest(
                convert(self.policy, Policy, "policy"), self.evidence, **options
            )
        return plain(policy), pairs
