"""Write a recorded negotiation out as files for `capneg check`."""

import shlex
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

import capneg
from capneg._files import write_json
from capneg_ops.output import clock_time
from capneg_schemas.canonical import encode, plain
from capneg_schemas.documents import Descriptor
from capneg_schemas.errors import InvalidInput
from capneg_schemas.records import DecisionRecord
from capneg_workers.replay import Replayed, circumstances_of


class CaseFiles(NamedTuple):
    command: str
    caveat: str | None
    """Why the command does not come to the replay's decision, if it does not."""


def write_case(folder: Path, record: DecisionRecord, replayed: Replayed) -> CaseFiles:
    """The descriptor is what was left of the offer after replicas, an answer and a parent."""
    offer = replace(replayed.offer or Descriptor(record.provider), agent=record.provider)
    documents = {"request": replayed.asking, "descriptor": offer, "policy": replayed.rules.policy}
    paths = {name: folder / f"{name}.json" for name in (*documents, "record")}
    if taken := next((path for path in paths.values() if path.exists()), None):
        raise InvalidInput("exists already; name another folder", source=str(taken))
    folder.mkdir(parents=True, exist_ok=True)
    for name, value in (documents | {"record": record}).items():
        write_json(paths[name], value)

    now, where = record.time // 1000, {name: str(path.absolute()) for name, path in paths.items()}
    words = ["capneg", "check", where["request"], where["descriptor"], "--policy", where["policy"]]
    words += ["--at", clock_time(now)]
    sides = {"requester": record.requester_labels, "provider": record.provider_labels}
    for side, labels in sides.items():
        words += [f"--{side}-label={key}={value}" for key, value in labels.items()]
    words += [f"--skill={record.skill}"] if record.skill else []
    offline = capneg.decide(
        *map(plain, documents.values()),
        requester_labels=record.requester_labels,
        provider_labels=record.provider_labels,
        now=now,
        skill=record.skill,
    )
    decision = replayed.verdict.decision
    if encode(offline) == encode(decision):
        caveat = None
    elif offline.agreed == decision.agreed and replayed.offer:
        caveat = "`check` comes to the same terms, but words its findings differently"
    else:
        caveat = f"`check` decides otherwise, as it cannot be told of {_untold(record, replayed)}"
    return CaseFiles(shlex.join(words), caveat)


def _untold(record: DecisionRecord, replayed: Replayed) -> str:
    known = circumstances_of(record)
    inputs = {
        "the hold": known.hold,
        "the party's refusal": known.refusal,
        "the provider's answer": known.answer and not replayed.offer,
        "the tools that lacked approval": known.unapproved,
        "the caller's grant": record.skill,
        "the parent grant": record.ancestors and not record.skill,
        "who is enrolled": not record.requester_key,
    }
    return " or ".join(name for name, mattered in inputs.items() if mattered) or "all the inputs"
