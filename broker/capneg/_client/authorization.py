"""Have the broker spend a call's budgets, and use up its confirmation."""

import json
import secrets

from capneg._client.channel import Channel
from capneg._client.retry import DEFAULT_TIMEOUT, with_retries
from capneg._clock import now_millis
from capneg_schemas.calls import Dues
from capneg_schemas.errors import Denied, Unavailable
from capneg_schemas.wire import Authorize, Done


async def settle(
    channel: Channel, grant_id: str, tool: str, arguments: object, dues: Dues, wait: float
) -> None:
    """Raises `Denied`, also if the broker cannot be reached."""
    fields = {
        "grant_id": grant_id,
        "key": secrets.token_hex(16),
        "started": now_millis(),
        "tool": tool,
        "amounts": {name: str(amount) for name, amount in dues.amounts.items()},
        "arguments": json.dumps(arguments or {}) if dues.needs_confirmation else None,
    }
    try:
        await with_retries(
            lambda seconds: channel.ask(Authorize, Done, seconds, **fields), DEFAULT_TIMEOUT
        )
    except Unavailable as error:
        problem = f"the call needs the broker, which cannot be reached: {error}"
        raise Denied(problem, code="unconfirmed") from None
