"""Tell an agent's webhooks apart, and delete those that no grant holds."""

from collections.abc import Awaitable, Callable

from capneg._gateway.a2a.owners import key_of
from capneg._gateway.a2a.upstream import A2aUpstream
from capneg._upstream import Message
from capneg_schemas.wire import Webhook


def identity_of(config: Message) -> Webhook:
    """Its name and its URL as digests, since a caller chooses their length, and may hide a secret
    in them."""
    name = key_of(str(config["id"])) if config.get("id") else None
    return Webhook(name, key_of(config.get("url")))


async def delete_unheld(
    upstream: A2aUpstream, task: str, held: Callable[[], Awaitable[set[Webhook]]]
) -> None:
    """Raises as `ask_about` does."""
    deleted: set[str] = set()
    # The list may come in pages, so it is asked for until it has nothing new to delete.
    while listed := _configs(await upstream.ask_about(task, "list_webhooks")):
        if not (names := _unheld(listed, await held()) - deleted):
            return
        for name in names:
            await upstream.ask_about(task, "delete_webhook", name or task)
        deleted |= names


def _unheld(configs: list[Message], held: set[Webhook]) -> set[str]:
    """The ids of the listed webhooks that no grant holds."""
    listed = {identity_of(each): str(each.get("id") or "") for each in configs}
    # Where the agent chose a webhook's id, only its URL tells which one it is.
    urls = {each.url for each in held - listed.keys()}
    return {name for each, name in listed.items() if each not in held and each.url not in urls}


def _configs(result: object) -> list[Message]:
    """From the list of either version."""
    listed = result.get("configs") if isinstance(result, dict) else result
    entries = (e for e in (listed if isinstance(listed, list) else ()) if isinstance(e, dict))
    configs = (entry.get("pushNotificationConfig", entry) for entry in entries)
    return [each for each in configs if isinstance(each, dict)]
