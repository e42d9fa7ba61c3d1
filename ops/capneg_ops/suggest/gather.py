"""Read the audit into the evidence."""

from capneg_ops.suggest.evidence import Evidence
from capneg_schemas.errors import Unavailable
from capneg_schemas.records import StoredDocument
from capneg_workers.audit import read_records
from capneg_workers.ledger import Sieve
from capneg_workers.log import Log
from capneg_workers.reports import read_reports
from capneg_workers.store import CALLS, DOCUMENTS, Store, document_key


async def gather(store: Store, evidence: Evidence, sieve: Sieve) -> None:
    # The calls come first: then the grant of each is on record by the time it is looked for.
    async for report in read_reports(store):
        evidence.add_report(report)
    for oldest in await Log(store, CALLS).first(1, ">", 0):
        if oldest.sequence > 1:
            evidence.calls_begin = int(oldest.time * 1000)
    async for _, record in read_records(store, sieve=sieve):
        digest = record.digests.descriptor
        if record.grant_id and digest and not evidence.has_descriptor(digest):
            stored, _ = await store.load(DOCUMENTS, document_key(digest), StoredDocument)
            if stored is None:
                problem = f"the store has lost the descriptor {digest} of the decision {record.id}"
                raise Unavailable(problem, code="store_unavailable")
            evidence.add_descriptor(digest, bytes(stored.document))
        evidence.add_record(record)
