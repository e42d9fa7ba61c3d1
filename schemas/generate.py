"""Write the JSON Schemas and the AsyncAPI file from the types: `python schemas/generate.py`."""

import json
from pathlib import Path
from typing import Any, Final, get_args

import msgspec

from capneg_schemas.decision import Decision
from capneg_schemas.documents import ALSO, Descriptor, Policy, Request
from capneg_schemas.grant import Claims
from capneg_schemas.records import DecisionRecord
from capneg_schemas.wire import VERSION, kind_of, messages, replies, subjects

Schema = dict[str, Any]

_DOCUMENTS: Final = {"descriptor": Descriptor, "request": Request, "policy": Policy}
_OUTPUTS: Final = {"decision": Decision, "grant": Claims, "audit-record": DecisionRecord}
_ANSWERS: Final[dict[type, tuple[type, ...]]] = {
    messages.Query: (replies.Proposed, replies.Decided),
    messages.Find: (replies.Found,),
    messages.ListProbed: (replies.ProviderPage,),
    messages.Inspect: (replies.Inspected,),
    messages.RecordProbe: (replies.Done,),
    messages.ReportMiss: (replies.Done,),
    messages.Follow: (replies.EventPage,),
    messages.Confirm: (replies.RevocationList,),
    messages.ListKeys: (replies.KeySet,),
    messages.ListHolders: (replies.HolderList,),
    messages.CheckGrant: (replies.GrantStatus,),
    messages.Load: (replies.Loaded,),
    messages.CountTasks: (replies.TaskCount,),
    messages.Authorize: (replies.Done,),
    messages.ListBudgets: (replies.BudgetList,),
    messages.SaveWork: (replies.Done,),
    messages.ListWork: (replies.WorkPage,),
    **dict.fromkeys((messages.Claim, messages.LookUp), (replies.Owners,)),
    **dict.fromkeys((messages.Negotiate, messages.Bind, messages.Decline), (replies.Decided,)),
    **dict.fromkeys(get_args(messages.PresenceMessage), (replies.Standing,)),
    **dict.fromkeys(
        (*get_args(messages.HandshakeMessage), messages.Revoke, messages.Report), (replies.Done,)
    ),
}
_PUSHES: Final[dict[subjects.Push, type]] = {
    "query": replies.Consult,
    "approval": replies.Consult,
    "revocations": replies.RevocationNews,
}
_FRAME: Final = (
    "Each payload is a frame: an Ed25519 signature (86 characters) or a MAC (43) in base64url, "
    "a line feed, and the JSON that the schema describes. See docs/protocol.md."
)


def generate() -> dict[str, str]:
    """The content of each file, by its path within this folder."""
    files = {"asyncapi.json": _asyncapi()}
    for name, kind in (_DOCUMENTS | _OUTPUTS).items():
        schema = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
        schema |= msgspec.json.schema(kind)
        files[f"json/{name}.schema.json"] = _as_written(schema) if name in _DOCUMENTS else schema
    return {path: json.dumps(_widen(content), indent=2) + "\n" for path, content in files.items()}


def _widen(node: Any) -> Any:
    if isinstance(node, list):
        return [_widen(child) for child in node]
    if not isinstance(node, dict):
        return node
    widened = {key: _widen(child) for key, child in node.items() if key != ALSO}
    return widened | {"type": [node["type"], node[ALSO]]} if ALSO in node else widened


def _as_written(schema: Schema) -> Schema:
    """Add what the reader accepts beyond the types: `x-` keys, and a list as `deny.scope`."""
    definitions = schema["$defs"]
    for definition in definitions.values():
        definition["patternProperties"] = {"^x-": {}}
    if "Denials" in definitions:
        properties = definitions["Denials"]["properties"]
        patterns = {"type": "array", "items": {"type": "string"}}
        properties["scope"] = {"anyOf": [properties["scope"], patterns]}
    _refuse_empty_restrictions(definitions)
    return schema


def _refuse_empty_restrictions(definitions: Schema) -> None:
    """As the reader does, where a rule or a budget would restrict nothing."""
    rule, budget = definitions["ArgumentRule"], definitions["CallBudget"]
    for definition in (rule, budget, definitions["ConfirmRule"]):
        for name, key in definition["properties"].items():
            if {"type": "null"} in key.get("anyOf", ()):
                kinds = [kind for kind in key["anyOf"] if kind != {"type": "null"}]
                listed = {"minItems": 1} if kinds[0].get("type") == "array" else {}
                definition["properties"][name] = {"anyOf": kinds} | listed
    rule["anyOf"] = [{"required": [key]} for key in rule["properties"] if key != "optional"]
    budget["oneOf"] = [{"required": ["calls"]}, {"required": ["sum", "max"]}]
    if "Request" not in definitions:
        budget["required"] = ["per"]


def _asyncapi() -> Schema:
    sent, answers = get_args(messages.AnyMessage), get_args(replies.AnyReply)
    _, schemas = msgspec.json.schema_components(
        [*sent, *answers, *get_args(replies.AnyPush)], ref_template="#/components/schemas/{name}"
    )
    for kind in sent:
        properties = schemas[kind.__name__]["properties"]
        for document in properties.keys() & _DOCUMENTS.keys():
            properties[document] = {"$ref": f"json/{document}.schema.json"}
    channels = {"inbox": _channel(subjects.inbox("{agent}") + ".{token}", answers)}
    channels["inbox"]["parameters"]["token"] = {"description": "Chosen by the agent."}
    operations: Schema = {}
    for kind in sent:
        tag = kind_of(kind)
        channels[tag] = _channel(subjects.from_agent("{agent}", tag), (kind,))
        operations[tag] = {
            "action": "receive",
            "channel": {"$ref": f"#/channels/{tag}"},
            "bindings": {"nats": {"queue": subjects.QUEUE}},
        }
        if kind is not messages.GiveUp:
            names = [answer.__name__ for answer in (*_ANSWERS[kind], replies.Failed)]
            operations[tag]["reply"] = {
                "channel": {"$ref": "#/channels/inbox"},
                "messages": [{"$ref": f"#/channels/inbox/messages/{name}"} for name in names],
            }
    for topic, kind in _PUSHES.items():
        name = f"push_{topic}"
        channels[name] = _channel(subjects.to_agent("{agent}", topic), (kind,))
        operations[name] = {"action": "send", "channel": {"$ref": f"#/channels/{name}"}}
    return {
        "asyncapi": "3.0.0",
        "info": {"title": "capneg worker", "version": str(VERSION), "description": _FRAME},
        "defaultContentType": "application/vnd.capneg.frame",
        "channels": channels,
        "operations": operations,
        "components": {"schemas": schemas},
    }


def _channel(address: str, kinds: tuple[type, ...]) -> Schema:
    names = [kind.__name__ for kind in kinds]
    return {
        "address": address,
        "parameters": {"agent": {"description": "The agent's enrolled name."}},
        "messages": {name: {"payload": {"$ref": f"#/components/schemas/{name}"}} for name in names},
    }


if __name__ == "__main__":
    for relative, text in generate().items():
        target = Path(__file__).parent / relative
        target.parent.mkdir(exist_ok=True)
        target.write_text(text, encoding="utf-8")
