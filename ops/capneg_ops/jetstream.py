"""JetStream's API in plain JSON, so that settings which nats-py does not know are not lost."""

import contextlib
from typing import Any, Final, TypeVar

import msgspec

from capneg_schemas.encoding import Stored, decode_stored
from capneg_schemas.errors import InvalidInput, Unavailable
from capneg_workers import Store, StreamReader, is_ours, stream_of

Json = dict[str, Any]
T = TypeVar("T", bound=Stored)

API_TIMEOUT_SECONDS: Final = 30


async def api_request(store: Store, subject: str, body: bytes, what: str) -> Json:
    with store.reaching():
        reply = await store.bus.request(subject, body, API_TIMEOUT_SECONDS)
    answer: Json = msgspec.json.decode(reply.data or b"{}")
    if error := answer.get("error"):
        problem = f"NATS could not {what}: {error.get('description')}"
        if error.get("code") == 503:
            raise Unavailable(problem, code="store_unavailable")
        raise InvalidInput(problem, code="store_refused")
    return answer


async def on_stream(store: Store, action: str, stream: str, request: Json | None = None) -> Json:
    body = msgspec.json.encode(request) if request else b""
    return await api_request(
        store, f"$JS.API.STREAM.{action}.{stream}", body, f"{action.lower()} {stream}"
    )


async def update_stream(store: Store, stream: str, **settings: object) -> None:
    config = (await on_stream(store, "INFO", stream))["config"]
    if config | settings != config:
        await on_stream(store, "UPDATE", stream, config | settings)


async def purge_through(store: Store, stream: str, sequence: int) -> None:
    """A stream that ends before that sequence goes on after it."""
    # NATS 2.9 takes a purge up to the first sequence for one of everything.
    if sequence > 0:
        await on_stream(store, "PURGE", stream, {"seq": sequence + 1})


async def delete_message(store: Store, stream: str, sequence: int) -> None:
    await on_stream(store, "MSG.DELETE", stream, {"seq": sequence, "no_erase": True})


async def readable_values(
    store: Store, bucket: str, keys: str, kind: type[T], after: int = 0
) -> dict[str, T]:
    """Of a bucket with no history. A damaged entry must not hide the others, so it is left out."""
    found, prefix = {}, f"$KV.{bucket}."
    async for entry in StreamReader(store, stream_of(bucket)).read(prefix + keys, after):
        with contextlib.suppress(InvalidInput):
            found[entry.subject.removeprefix(prefix)] = decode_stored(entry.data, kind, bucket)
    return found


async def stream_names(store: Store) -> list[str]:
    """The names of capneg's streams. The account may have others."""
    names: list[str] = []
    while True:
        request = msgspec.json.encode({"offset": len(names)})
        page = await api_request(store, "$JS.API.STREAM.NAMES", request, "list the streams")
        names += page["streams"] or []
        if not page["streams"] or len(names) >= page["total"]:
            return sorted(filter(is_ours, names))
