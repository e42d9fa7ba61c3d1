"""The operator's commands that watch and change a running broker."""

from __future__ import annotations

import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from capneg._messages import printable
from capneg_ops.cli._flags import (
    AddCommand,
    agents_folder,
    commands_of,
    operator_credentials,
    operator_flags,
    read_labels,
    read_public_key,
)
from capneg_ops.cli._operator import exit_after, instance_flag, instance_of, operate, report_effect
from capneg_ops.cli._rotate import add_cutoff, add_rotations
from capneg_ops.output import Exit, call_terms, clock_time, print_json, table
from capneg_ops.process import run_until_stopped
from capneg_schemas.errors import Denied, InvalidInput, Unavailable

if TYPE_CHECKING:
    from capneg_ops.admin.control import Control, PendingApproval
    from capneg_schemas.records import DecisionRecord, Revocation
    from capneg_schemas.wire import Event
    from capneg_workers import RecordDecoder


_Entry = dict[str, Any]

_POLL_SECONDS = 0.2


def add_commands(add: AddCommand) -> None:
    operator_flags(add("agents", "list the agents, with their replicas and holds", run_agents))
    _grants_flags(add("grants", "list the live grants", run_grants))
    _watch_flags(add("watch", "show events as they happen, until interrupted", run_watch))
    _revoke_flags(add("revoke", "end a grant, or suspend an agent", run_revoke))
    _lift_flags(add("lift", "end a suspension or a block", run_lift))
    _remove_flags(add("remove", "cut an agent off, and revoke its grants", run_remove))
    _label_flags(add("label", "change an agent's labels; its grants follow", run_label))
    _approvals_flags(add("approvals", "list the tools that wait for approval", run_approvals))
    _approve_flags(add("approve", "accept a tool's new or changed definition", run_approve))
    _reissue_flags(add("reissue", "let older credentials serve and call", run_reissue))
    add_cutoff(add)
    add = commands_of(add("rotate", "replace a key"))
    _rotate_agent_flags(
        add("agent", "give an agent a new key and new credentials", run_rotate_agent)
    )
    add_rotations(add)


def run_agents(arguments: Namespace) -> Exit:
    from capneg_ops.admin.control import list_agents, shown_state

    entries = operate(arguments, list_agents)
    rows = [
        [
            entry["name"],
            shown_state(entry),
            _replicas(entry),
            str(entry["instances"]),
            _show_labels(entry["labels"]),
            ", ".join(entry["blocked_from"]),
        ]
        for entry in entries
    ]
    heading = ["AGENT", "STATE", "REPLICAS", "INSTANCES", "LABELS", "BLOCKED FROM"]
    return _show_list(arguments, entries, [heading, *rows], "no agents yet")


def _replicas(agent: dict[str, Any]) -> str:
    from capneg._clock import now_millis

    until = agent["standing_until"]
    if until is None or until * 1000 <= now_millis():
        return str(agent["replicas"])
    return f"{agent['replicas'] or 'away'}, offer stands until {clock_time(until)}"


def _grants_flags(command: ArgumentParser) -> None:
    command.add_argument("--agent", metavar="NAME", help="only those that it holds or provides")
    instance_flag(command)
    command.add_argument("--all", action="store_true", help="the revoked ones too")
    operator_flags(command)


def run_grants(arguments: Namespace) -> Exit:
    from capneg_schemas.documents import agent_name, format_moment
    from capneg_schemas.instances import address_of

    name = None if arguments.agent is None else agent_name(arguments.agent, "--agent")
    instance = instance_of(arguments)
    entries, decoder = operate(arguments, lambda control: _read_grants(control, name))
    entries = [entry for entry in entries if arguments.all or not entry["revocation"]]
    entries = [entry for entry in entries if instance in (None, entry["instance"])]
    rows = [
        [
            entry["grant_id"],
            address_of(entry["requester"], entry["instance"]),
            entry["provider"],
            format_moment(entry["expires_at"]),
            _grant_note(entry),
        ]
        for entry in entries
    ]
    heading = ["GRANT", "HOLDER", "PROVIDER", "EXPIRES", "NOTE"]
    if arguments.json or not entries:
        _show_list(arguments, entries, [], "no live grants")
    else:
        for line, entry in zip(table([heading, *rows], wrap=False), [{}, *entries], strict=True):
            print(line, *_call_lines(entry.get("agreed")), sep="\n")
    return exit_after(decoder)


async def _read_grants(control: Control, name: str | None) -> tuple[list[_Entry], RecordDecoder]:
    from capneg_workers import ANY

    ledger = control.ledger
    pairs = [(name, ANY), (ANY, name)] if name else [(ANY, ANY)]
    records = {sequence: r for pair in pairs async for sequence, r in ledger.live_grants(*pair)}
    revoked = await ledger.revoked()
    in_order = sorted(records, key=lambda position: (records[position].time, position))
    return [_grant_entry(records[position], revoked) for position in in_order], ledger.decoder


def _grant_entry(record: DecisionRecord, revoked: dict[str, Revocation]) -> _Entry:
    from capneg_schemas.encoding import plain

    revocations = (revoked.get(grant.grant_id) for grant in reversed(record.lineage))
    revocation = next(filter(None, revocations), None)
    return {
        "grant_id": record.id,
        "requester": record.requester,
        "instance": record.instance,
        "subject": record.subject,
        "provider": record.provider,
        "issued_at": record.time // 1000,
        "expires_at": record.expires_at,
        "ancestors": [ancestor.grant_id for ancestor in record.ancestors],
        "skill": record.skill,
        "agreed": plain(record.decision.agreed),
        "revocation": plain(revocation) if revocation else None,
    }


def _call_lines(agreed: object) -> list[str]:
    import msgspec

    from capneg_schemas.decision import Agreement

    terms = call_terms(msgspec.convert(agreed, Agreement)) if agreed else ()
    return [printable(f"  {label:<9} {text}") for label, text in terms]


def _grant_note(entry: _Entry) -> str:
    if revocation := entry["revocation"]:
        detail = f" ({revocation['detail']})" if revocation["detail"] else ""
        return f"revoked: {revocation['reason']}{detail}"
    if entry["skill"]:
        return f"exchanged for {entry['ancestors'][-1]}, to serve {entry['skill']}"
    return f"delegated from {entry['ancestors'][-1]}" if entry["ancestors"] else ""


def _show_list(
    arguments: Namespace, entries: list[_Entry], rows: Sequence[list[str]], empty: str
) -> Exit:
    if arguments.json:
        print_json(entries)
    else:
        print(*(table(rows, wrap=False) if entries else [empty]), sep="\n")
    return Exit.SUCCESS


def _watch_flags(command: ArgumentParser) -> None:
    command.add_argument("--agent", metavar="NAME", help="only its events, as it gets them")
    start = command.add_mutually_exclusive_group()
    start.add_argument("--after", metavar="CURSOR", help="go on after an event's cursor")
    start.add_argument("--since", metavar="DURATION", help="start that long ago, such as 10m")
    operator_flags(command)


def run_watch(arguments: Namespace) -> Exit:
    run_until_stopped(_watch(arguments))
    return Exit.SUCCESS


async def _watch(arguments: Namespace) -> None:
    import asyncio

    from capneg._clock import now_millis
    from capneg_ops.admin.control import controlling
    from capneg_schemas.documents import Duration, agent_name, convert
    from capneg_schemas.encoding import plain
    from capneg_schemas.wire import Cursor
    from capneg_workers import ANY, EventFeed

    agent = ANY if arguments.agent is None else agent_name(arguments.agent, "--agent")
    ago = 0 if arguments.since is None else convert(arguments.since, Duration, "--since")
    since = now_millis() - 1000 * ago
    cursor = None if arguments.after is None else Cursor.parse(arguments.after)
    async with controlling(operator_credentials(arguments)) as control:
        feed = EventFeed(control.ledger, control.registry)
        cursor = cursor or await feed.cursor_at(since)
        print("watching; Ctrl-C stops", file=sys.stderr, flush=True)
        while not control.store.bus.closed.is_set():
            try:
                page = await feed.page(cursor, agent)
            except Unavailable:
                await asyncio.sleep(_POLL_SECONDS)
                continue
            for event in page.events:
                print(json.dumps(plain(event)) if arguments.json else _describe_event(event))
            cursor = Cursor.parse(page.cursor)
            await asyncio.sleep(0 if page.more else _POLL_SECONDS)
        raise Unavailable("NATS closed the connection", code="bus_unavailable")


def _describe_event(event: Event) -> str:
    from capneg_schemas.instances import address_of

    pair = f"{address_of(event.requester, event.instance)} -> {event.provider}"
    about, detail = event.confirmation_id or event.grant_id, event.tool or event.reason
    parts = (clock_time(event.time), f"{event.type:<8}", about, pair, detail)
    return printable("  ".join(filter(None, parts)))


def _revoke_flags(command: ArgumentParser) -> None:
    what = command.add_mutually_exclusive_group(required=True)
    what.add_argument("id", metavar="GRANT", nargs="?", help="a grant's id")
    what.add_argument("--agent", metavar="NAME", help="all its grants; it stays suspended")
    blocking = "all the grants of that pair, which cannot negotiate until lifted"
    command.add_argument("--block", action="store_true", help=blocking)
    _reason_flag(command, "revoked by the operator")


def run_revoke(arguments: Namespace) -> Exit:
    from capneg._client import check_grant_id, check_reason
    from capneg_schemas.documents import agent_name

    reason = check_reason(arguments.reason)
    if arguments.agent is None:
        grant_id, block = check_grant_id(arguments.id), arguments.block
        effect = operate(arguments, lambda control: control.revoke(grant_id, reason, block=block))
        news = (
            "the pair is blocked until `capneg lift REQUESTER PROVIDER`"
            if block
            else "it is revoked"
        )
        return report_effect(arguments, effect, news)
    if arguments.block:
        raise InvalidInput("--block takes a grant; --agent suspends by itself", code="usage")
    name = agent_name(arguments.agent, "--agent")
    effect = operate(arguments, lambda control: control.hold(name, None, reason))
    return report_effect(arguments, effect, f"{name} is suspended until `capneg lift {name}`")


def _lift_flags(command: ArgumentParser) -> None:
    command.add_argument("agent", metavar="AGENT")
    command.add_argument("provider", metavar="PROVIDER", nargs="?", help="for a block")
    operator_flags(command)


def run_lift(arguments: Namespace) -> Exit:
    from capneg_schemas.documents import agent_name

    name = agent_name(arguments.agent, "AGENT")
    provider = None if arguments.provider is None else agent_name(arguments.provider, "PROVIDER")
    operate(arguments, lambda control: control.lift(name, provider))
    if arguments.json:
        print_json({"agent": name, "provider": provider})
    else:
        print(f"{name} is no longer {f'blocked from {provider}' if provider else 'suspended'}")
    return Exit.SUCCESS


def _remove_flags(command: ArgumentParser) -> None:
    command.add_argument("agent", metavar="AGENT")
    _reason_flag(command, "the agent was removed")


def run_remove(arguments: Namespace) -> Exit:
    from capneg._client import check_reason
    from capneg_ops.admin.removal import remove_agent
    from capneg_schemas.documents import agent_name

    name, reason = agent_name(arguments.agent, "AGENT"), check_reason(arguments.reason)
    effect, is_told, has_all = operate(arguments, lambda c: remove_agent(c, name, reason))
    _warn_unless_told(name, is_told=is_told)
    if not has_all:
        _warn(f"if an older capneg rotated {name}'s key, NATS still admits the user from before")
    return report_effect(arguments, effect, f"{name} is removed", nats_told=is_told)


def _warn_unless_told(name: str, *, is_told: bool) -> None:
    if not is_told:
        _warn(
            f"NATS has not been told, so {name}'s old credentials can still connect and listen "
            "until a `capneg controller` tells it; if one runs, see `capneg store status`"
        )


def _warn(problem: str) -> None:
    print(f"capneg: warning: {problem}", file=sys.stderr)


def _label_flags(command: ArgumentParser) -> None:
    command.add_argument("agent", metavar="AGENT")
    command.add_argument("pairs", metavar="K=V", nargs="*", help="set it; other labels stay")
    command.add_argument("--remove", metavar="K", action="append", default=[], help="repeatable")
    operator_flags(command)


def run_label(arguments: Namespace) -> Exit:
    from capneg_ops.admin.enrolment import label_agent
    from capneg_schemas.documents import agent_name

    name, given = agent_name(arguments.agent, "AGENT"), read_labels(arguments.pairs, "K=V")
    if not (given or arguments.remove):
        raise InvalidInput("give K=V or --remove K; `capneg agents` lists labels", code="usage")
    labels, effect = operate(arguments, lambda c: label_agent(c, name, given, arguments.remove))
    news = printable(f"{name} has {_show_labels(labels) or 'no labels'}")
    return report_effect(arguments, effect, news, labels=labels)


def _show_labels(labels: dict[str, str]) -> str:
    return ", ".join(f"{key}={value}" for key, value in labels.items())


def _reason_flag(command: ArgumentParser, default: str) -> None:
    command.add_argument("--reason", metavar="TEXT", default=default, help="told to both parties")
    operator_flags(command)


def _approvals_flags(command: ArgumentParser) -> None:
    command.add_argument("provider", metavar="PROVIDER", nargs="?", help="only its tools")
    operator_flags(command)


def run_approvals(arguments: Namespace) -> Exit:
    from capneg.engine import approval_command, definitions_in
    from capneg_schemas.documents import agent_name

    name = None if arguments.provider is None else agent_name(arguments.provider, "PROVIDER")
    waiting = operate(arguments, lambda control: control.pending_approvals(name))
    if arguments.json:
        print_json([each._asdict() for each in waiting])
        return Exit.SUCCESS
    for each in waiting:
        print(printable(f"{each.provider}  {each.tool}  {each.change}"))
        for digest in sorted(definitions_in(each.approved)):
            print(printable(f"  was  {digest or 'no digest'}"))
        print(printable(f"  now  {each.digest or 'no digest'}"))
        print(printable(f"  {approval_command(each.provider, each.tool, each.digest)}"))
    if not waiting:
        print("nothing waits for approval")
    return Exit.SUCCESS


def _approve_flags(command: ArgumentParser) -> None:
    command.add_argument("provider", metavar="PROVIDER")
    command.add_argument("tools", metavar="TOOL", nargs="*")
    exactly = "only this digest of the tool, as `approvals` showed it"
    command.add_argument("--digest", metavar="DIGEST", help=exactly)
    command.add_argument("--all", action="store_true", help="all of its tools that wait")
    operator_flags(command)


def run_approve(arguments: Namespace) -> Exit:
    from capneg_ops.admin.control import pins_of
    from capneg_schemas.documents import agent_name

    name, tools = agent_name(arguments.provider, "PROVIDER"), arguments.tools
    if bool(tools) == arguments.all:
        raise InvalidInput("either name the tools, or give --all", code="usage")
    if arguments.digest is not None and len(tools) != 1:
        raise InvalidInput("--digest goes with exactly one tool", code="usage")

    async def action(control: Control) -> list[PendingApproval]:
        chosen = _chosen(await control.pending_approvals(name), tools, arguments.digest)
        await control.approve(name, chosen)
        return chosen

    approved = operate(arguments, action)
    if arguments.json:
        print_json({"provider": name, "approved": pins_of(approved)})
        return Exit.SUCCESS
    for each in approved:
        print(printable(f"approved {each.tool} of {name} with {each.digest or 'no digest'}"))
    if not approved:
        print(f"no tool of {name} waits for approval")
    return Exit.SUCCESS


def _chosen(
    waiting: list[PendingApproval], tools: Sequence[str], digest: str | None
) -> list[PendingApproval]:
    chosen = [each for each in waiting if not tools or each.tool in tools]
    if strays := set(tools).difference(each.tool for each in chosen):
        problem = f"{min(strays)!r} does not wait for approval; `capneg approvals` lists what does"
        raise InvalidInput(problem, code="not_found")
    named = [each for each in chosen if digest in (None, each.digest)]
    if chosen and not named:
        now = " or ".join(repr(each.digest) for each in chosen)
        problem = f"the digest of {chosen[0].tool!r} is now {now}, so nothing was approved"
        raise Denied(problem, code="changed")
    return named


def _reissue_flags(command: ArgumentParser) -> None:
    command.add_argument("name", metavar="NAME")
    where = "its credentials, which are rewritten; default: NAME.creds in DIR/agents, or in agents"
    command.add_argument("--file", metavar="FILE", type=Path, help=where)
    command.set_defaults(out=None)
    operator_flags(command)


def run_reissue(arguments: Namespace) -> Exit:
    from capneg_ops.admin.rotation import reissue_agent
    from capneg_schemas.documents import agent_name

    name = agent_name(arguments.name, "NAME")
    path = arguments.file or agents_folder(arguments) / f"{name}.creds"
    operate(arguments, lambda control: reissue_agent(control, name, path))
    if arguments.json:
        print_json({"name": name, "credentials": str(path)})
    else:
        print(f"{name} can serve and call, with the same key, once it connects with {path}")
    return Exit.SUCCESS


def _rotate_agent_flags(command: ArgumentParser) -> None:
    command.add_argument("name", metavar="NAME")
    lasting = "how long its old key still works; default: 1d, and 0 ends it now"
    command.add_argument("--grace", metavar="DURATION", default="1d", help=lasting)
    command.add_argument("--public-key", metavar="FILE", help="its own new Ed25519 key, as PEM")
    command.add_argument(
        "--out", metavar="FOLDER", type=Path, help="default: DIR/agents, or agents"
    )
    operator_flags(command)


def run_rotate_agent(arguments: Namespace) -> Exit:
    from capneg_ops.admin.rotation import rotate_agent
    from capneg_schemas.documents import agent_name

    name, grace = agent_name(arguments.name, "NAME"), _seconds(arguments.grace, "--grace")
    path = agents_folder(arguments) / f"{name}.creds"
    key = read_public_key(arguments)
    is_told = operate(arguments, lambda control: rotate_agent(control, name, path, grace, key))
    if not grace:
        _warn_unless_told(name, is_told=is_told)
    if arguments.json:
        print_json({"name": name, "credentials": str(path), "nats_told": is_told})
    else:
        old = f"works for {grace} s more" if grace else "no longer works"
        print(f"{name} has a new key: {path}; the old one {old}")
    return Exit.SUCCESS


def _seconds(text: str, flag: str) -> int:
    from capneg_schemas.documents import Duration, convert

    return 0 if text in ("0", "0s") else convert(text, Duration, flag)
