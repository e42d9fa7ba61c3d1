"""Word a refusal so that the client shows it to its model."""

from capneg._gateway.jsonrpc import Fault, Message, failure, result
from capneg._gateway.mcp.revisions import stated_version
from capneg_schemas.errors import Error, Unavailable


def refusal(request: Message, error: Error) -> Message:
    """Clients pass a tool's result on to the model, and keep a protocol error to themselves."""
    if request.get("method") != "tools/call" or isinstance(error, Fault | Unavailable):
        return failure(request.get("id"), error)
    denial = {
        "content": [{"type": "text", "text": f"capneg denied this call: {error}"}],
        "isError": True,
        "_meta": {"capneg/denied": error.code},
    }
    complete = {"resultType": "complete"} if stated_version(request) else {}
    return result(request.get("id"), denial | complete)
