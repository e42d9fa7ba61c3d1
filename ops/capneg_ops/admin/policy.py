"""Put a policy in force."""

from typing import Final

from msgspec import Raw

from capneg._readers import read_document
from capneg_ops.admin.changes import change
from capneg_ops.admin.control import Control, Effect
from capneg_ops.audit.retention import check_policy, kept_for
from capneg_schemas.documents import Policy
from capneg_schemas.encoding import encode
from capneg_schemas.errors import InvalidInput
from capneg_schemas.records import StoredDocument
from capneg_workers import CONFIG, AuditCapacity, Store, ensure_policy, stream_of

_KEY: Final = "policy"


@change("policy.set", "admin")
async def set_policy(
    control: Control, policy: Policy, if_digest: str | None = None
) -> tuple[str, Effect]:
    """Returns its digest. With `if_digest`, it replaces only the policy that has that digest."""
    check_policy(policy, kept_for(await AuditCapacity.of(control.store)))
    before = await control.ledger.revocations.last_sequence()
    if if_digest is None:
        digest = await control.registry.set_policy(policy)
    else:
        digest = await _swap(control.store, policy, if_digest)
    effect = await control._effect(before, waits_for_caches=True)
    return digest, effect._replace(
        revoked=[r for r in effect.revoked if r.cause in ("policy", "ancestor")]
    )


async def _swap(store: Store, policy: Policy, expected: str) -> str:
    new = read_document(encode(policy), Policy, "policy")
    while True:
        held, revision = await store.load(CONFIG, _KEY, StoredDocument)
        found = held and read_document(bytes(held.document), Policy, "the stored policy").digest
        if found != expected:
            problem = (
                f"the policy in force is {found or 'none'}, not {expected}, so nothing was "
                "changed; see `capneg policy history`"
            )
            raise InvalidInput(problem, code="conflict")
        if await store.swap(CONFIG, _KEY, StoredDocument("policy", Raw(new.json)), revision):
            await store.sync(stream_of(CONFIG))
            return new.digest


async def seed_policy(control: Control, policy: Policy | None) -> None:
    """Store it if there is none. Otherwise the stored one stays, with a warning if it differs."""
    if policy is not None and not await control.registry.has_policy():
        await _seed(control, policy)
    else:
        await ensure_policy(control.registry, policy)


@change("policy.seed", "admin")
async def _seed(control: Control, policy: Policy) -> None:
    if not await control.registry.seed_policy(policy):
        raise InvalidInput("another policy was stored first", code="conflict")
