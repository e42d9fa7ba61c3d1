"""Every error code, with its cause and what to do about it. docs/errors.md is made from this.

A test compares the table with what the source raises. The codes of `Rejected` are those of
findings, which the engine defines.
"""

from typing import Final, NamedTuple

DENIED: Final = "Denied"
INVALID: Final = "InvalidInput"
UNAVAILABLE: Final = "Unavailable"
FAILED: Final = "CallFailed"
MANIFEST: Final = "ManifestError"
NEGOTIATION: Final = "NegotiationError"


class Entry(NamedTuple):
    """Codes that share a remedy, and the exceptions that carry them. Spaces separate each."""

    codes: str
    cause: str
    remedy: str
    exceptions: str = ""
    """Empty for those of its section."""


class Section(NamedTuple):
    title: str
    exceptions: str
    entries: tuple[Entry, ...]


# fmt: off
SECTIONS: Final = (
    Section("Grants and guards", DENIED, (
        Entry("not_granted over_limit", "The call goes beyond the grant.",
              "Request more, or change the policy."),
        Entry("expired", "The grant or manifest has expired.", "Renew it, or use a lease.",
              f"{DENIED} {INVALID} {MANIFEST}"),
        Entry("revoked", "The grant or its parent is revoked, or its epoch has ended.",
              "Negotiate again."),
        Entry("unconfirmed", "The guard has lost touch with the broker.",
              "Retry when the broker is back."),
        Entry("bad_token", "The token is unreadable, or is not this broker's.",
              "Send it unchanged.", f"{DENIED} {INVALID}"),
        Entry("bad_signature", "The signature does not verify.", "Check the keys.",
              f"{DENIED} {INVALID} {MANIFEST}"),
        Entry("no_grant no_holder bad_proof",
              "The call lacks a grant, or valid proof of its holder.", "Send both."),
        Entry("wrong_holder not_holder wrong_provider", "The grant names another agent.",
              "Negotiate your own."),
        Entry("not_delegable confined own_grant", "This grant cannot be delegated or exchanged.",
              "Negotiate directly."),
        Entry("not_loaded", "The agreement is too large for its token.",
              "Await `guard.load(token)` first."),
        Entry("needs_authorize", "A budget or a confirmation applies.",
              "Use `guard.authorize` in place of `check`."),
        Entry("over_budget", "A budget is spent.", "Wait for `retry_after`, if it is set."),
        Entry("no_ledger", "The file that counts budgets is unusable.", "Repair the named file."),
        Entry("needs_confirmation", "A person must confirm the call.",
              "Call again after `capneg confirm`."),
        Entry("too_many_confirmations", "Too many calls wait for a person.", "Answer some."),
        Entry("confirmation_refused", "A person refused the call.", "Do not retry."),
        Entry("bad_amount", "An amount is negative or is no number.", "Pass a finite number."),
        Entry("bad_arguments bad_path bad_command", "An argument cannot be checked safely.",
              "Write it plainly."),
        Entry("protected", "The file controls permissions, or what runs later.",
              "Edit it yourself."),
        Entry("unmapped", "Nothing says which of the tool's arguments are paths.",
              "Mark or map them."),
        Entry("unenforceable unguardable", "A restriction cannot be enforced on this tool.",
              "Change the rule or the tool.", f"{DENIED} {INVALID}"),
        Entry("unchecked", "The request was rerouted after its check.",
              "Rewrite requests before `GrantMiddleware`."),
        Entry("tool_changed tool_pending", "The grant does not pin the tool's present definition.",
              "Approve it, or negotiate again."),
        Entry("rejected", "The request of a gateway or the hook was refused.",
              "Try it with `capneg check`."),
        Entry("denied", "The provider denied the call.", "Read its message."),
    )),
    Section("Calls", UNAVAILABLE, (
        Entry("no_replica not_served", "No replica serves the tool, so the call did not run.",
              "Start one."),
        Entry("timeout replica_lost closing cancelled",
              "No answer came, and **the call may have run**.", "Retry only if that is safe."),
        Entry("call_failed abandoned", "The provider's function raised, or never answered.",
              "Read the provider's log.", FAILED),
        Entry("renewing", "The lease has no grant for now.", "Retry."),
        Entry("blocked", "The provider's event loop is stuck.", "Move blocking work to a thread."),
        Entry("closed", "The guard, lease or replica has stopped.", "Open another.",
              f"{DENIED} {UNAVAILABLE}"),
        Entry("not_connected", "The agent is not connected.", "Connect first.", INVALID),
        Entry("forked wrong_loop", "The object belongs to another process or event loop.",
              "Connect in this one.", f"{DENIED} {INVALID}"),
    )),
    Section("Reaching the broker", UNAVAILABLE, (
        Entry("provider_absent", "The provider is not advertising.",
              "Start it, and check its name."),
        Entry("awaiting_provider handshake_timeout", "A party to the handshake has not answered.",
              "Retry."),
        Entry("changed", "The terms changed meanwhile.", "Retry.", f"{UNAVAILABLE} {DENIED}"),
        Entry("rate_limited", "The agent has used up a rate limit or quota.", "Slow down."),
        Entry("overloaded busy", "A queue is full.", "Slow down, or add capacity.",
              f"{UNAVAILABLE} {DENIED}"),
        Entry("no_workers controller_unavailable", "No such process answers.", "Start one."),
        Entry("bus_unavailable redis_unavailable store_unavailable",
              "NATS, Redis or JetStream is down or full.", "See [monitoring](monitoring.md)."),
        Entry("unavailable", "The server that the message names does not answer.", "Check it."),
        Entry("clock_skew", "The agent's clock differs from the broker's.", "Synchronise them.",
              INVALID),
        Entry("worker_clock", "A worker's clock is wrong.", "Synchronise it."),
        Entry("internal bad_reply error", "Something failed unexpectedly.", "Read the logs.",
              f"{UNAVAILABLE} {DENIED}"),
    )),
    Section("Input and set-up", INVALID, (
        Entry("invalid_input usage", "A document, argument or flag is wrong.",
              "Correct the one that is named."),
        Entry("unknown_format", "The file describes no provider.",
              "Give a card, an MCP reply, a manifest or a descriptor."),
        Entry("unknown_profile", "No such profile is defined.", "Check its name."),
        Entry("too_large", "A [limit](#limits) is passed.", "Send less.",
              f"{INVALID} {DENIED} {FAILED} {MANIFEST} {NEGOTIATION}"),
        Entry("unauthenticated wrong_agent",
              "The credentials are refused, or are another agent's.", "Check the file."),
        Entry("credentials_expired", "An instance's credentials have ended.", "Join again.",
              f"{INVALID} {UNAVAILABLE}"),
        Entry("old_credentials", "The credentials do not permit calls.", "Run `capneg reissue`."),
        Entry("tls", "TLS with NATS failed.", "Check its certificate and authority."),
        Entry("malformed out_of_order", "A message breaks the [protocol](protocol.md).",
              "Fix the client."),
        Entry("unsupported_version", "This release does not know the format.", "Upgrade it.",
              f"{INVALID} {DENIED} {MANIFEST}"),
        Entry("not_found unknown_grant unknown_trust", "Nothing has that name or id.", "Check it.",
              f"{INVALID} {DENIED}"),
    )),
    Section("Gateways and the sidecar", DENIED, (
        Entry("upstream", "The server behind the gateway failed.", "Read the gateway's log.",
              f"{UNAVAILABLE} {DENIED}"),
        Entry("bad_json bad_message bad_meta bad_params header_mismatch unasked",
              "The message is malformed or unexpected.", "Fix the client."),
        Entry("batch", "JSON-RPC batches are not served.", "Send one message at a time."),
        Entry("unknown_method bad_method wrong_method",
              "The JSON-RPC or HTTP method is not served.", "Use another."),
        Entry("wrong_version extension_required",
              "The client does not use the agreed version or extension.",
              "Request what it speaks."),
        Entry("no_endpoint", "The provider advertises no usable endpoint.",
              "Put it behind a gateway."),
        Entry("no_session unknown_task unknown_context call_ended",
              "It has ended, or is another caller's.", "Start another."),
        Entry("too_many_tasks", "The agent's list of tasks is too long.", "Filter by `contextId`."),
        Entry("skills_unchecked", "The grant covers only some of the agent's skills.",
              "See [A2A](a2a.md)."),
        Entry("foreign_origin", "A web page of another origin called.", "Call from a program."),
        Entry("bad_secret", "The sidecar's secret is wrong.", "Use the URL that it printed."),
        Entry("not_serving", "The agent serves no such tool or grant.", "Serve it first.",
              f"{DENIED} {INVALID}"),
    )),
    Section("Joining, and platform tokens", DENIED, (
        Entry("untrusted_issuer untrusted_subject wrong_audience ambiguous_token",
              "The token matches no trust entry, or several.",
              "Compare it with `capneg trust list`."),
        Entry("bad_algorithm", "The token's algorithm is not accepted.",
              "Change the issuer's signing key."),
        Entry("token_expired token_not_yet_valid token_revoked", "The token is not current.",
              "Get another."),
        Entry("no_token", "The token's file is empty.", "Check its mount.", UNAVAILABLE),
        Entry("issuer_unavailable", "The issuer's keys cannot be fetched.",
              "Check the entry's `--jwks`.", UNAVAILABLE),
        Entry("not_enrolled", "The agent is unknown or removed.", "Enrol it."),
        Entry("instance_ended instance_changed",
              "The instance was cut off, or its identity changed.", "Join with new keys."),
        Entry("too_many_instances", "The agent has its maximum of instances.", "End some.",
              UNAVAILABLE),
    )),
    Section("Operators' commands", INVALID, (
        Entry("forbidden", "Your role does not allow it.", "Ask an `admin`.", DENIED),
        Entry("not_prober", "No rule lets the agent probe.", "Add `may_probe: true`.", DENIED),
        Entry("already_enrolled already_trusted key_ended", "The name or key has been used.",
              "Choose another."),
        Entry("ambiguous_trust", "A token could match two entries.",
              "Make their subjects disjoint."),
        Entry("conflict", "Another policy was stored first.", "See `capneg policy history`."),
        Entry("answered lapsed", "The confirmation is no longer open.",
              "Have the agent call again."),
        Entry("replayed", "The order was sent twice.", "Check whether it took effect.", DENIED),
        Entry("key_in_use", "Grants still need the older key.", "Wait."),
        Entry("store_in_use", "The store is in use or not empty.",
              "Stop the workers, and consider `--replace`."),
        Entry("would_drop_records retention_too_short retention_too_small",
              "The audit needs more than that.", "Keep more."),
        Entry("store_refused", "JetStream refuses the setting.", "Check its cluster and limits."),
        Entry("damaged archive_damaged", "A record is unreadable.", "Run `capneg audit verify`."),
        Entry("users_not_ended", "NATS still admits a removed agent.",
              "Check that a controller runs.", UNAVAILABLE),
        Entry("port_in_use server_missing no_scratch_space",
              "A port, a program or temporary space is lacking.", "Provide it.", UNAVAILABLE),
    )),
    Section("Manifests and bindings", NEGOTIATION, (
        Entry("invalid_manifest invalid_token unreadable_scope unsigned not_yet_valid",
              "The manifest cannot be used.", "Create it again.", MANIFEST),
        Entry("no_key", "The secret is missing.", "Pass `secret_key`.", MANIFEST),
        Entry("too_complex", "The patterns take too long to compare.", "Simplify them."),
        Entry("invalid_negotiation invalid_transition invalid_requirements",
              "The step or its input is wrong.", "Correct it."),
        Entry("agent_mismatch inconsistent scope_exceeds_manifest",
              "The binding does not fit its manifest.", "Negotiate again."),
        Entry("manifest_bad_signature bad_binding_mac bad_binding_tag binding_not_authenticated",
              "The binding is not authentic.", "Bind again, with the key."),
        Entry("binding_expired binding_not_yet_valid manifest_expired manifest_not_yet_valid",
              "The binding is not current.", "Bind again."),
    )),
)
# fmt: on
