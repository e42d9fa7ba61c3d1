"""What the routes take and give. Requests are read by these types, and OpenAPI is made of them."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from capneg._client import Tool
from capneg_schemas.budgets import Balance
from capneg_schemas.decision import Agreement, Decision
from capneg_schemas.wire import MAX_MATCHES, MAX_TIMEOUT_SECONDS, Match

Json = dict[str, Any]
Request = Annotated[Json, Meta(description="A request document. `agent` may be left out.")]
Descriptor = Annotated[Json, Meta(description="A descriptor document. `agent` may be left out.")]
Held = Annotated[str, Meta(description="The `id` of a grant or a lease that this sidecar holds.")]
Timeout = Annotated[
    float, Meta(gt=0, le=MAX_TIMEOUT_SECONDS, description="The seconds that it may take.")
]
Wait = Annotated[float, Meta(ge=0, description="The seconds to wait for a person's confirmation.")]
Poll = Annotated[float, Meta(ge=0, le=300, description="The seconds to wait for an answer.")]


class Body(Struct, forbid_unknown_fields=True):
    """A misspelt key could be a restriction, so none is passed over."""


class Negotiate(Body):
    provider: str
    request: Request
    timeout: Timeout | None = None


class Lease(Body):
    provider: str
    request: Request
    idle: Annotated[
        float, Meta(gt=0, le=86400, description="It ends once unused for so many seconds.")
    ] = 600


class Find(Body):
    request: Request
    limit: Annotated[int, Meta(ge=1, le=MAX_MATCHES)] = 20
    timeout: Timeout | None = None


class Accept(Body):
    token: str


class OfGrant(Body):
    grant: Held


class Delegate(OfGrant):
    agent: str
    request: Request
    timeout: Timeout | None = None


class Exchange(Negotiate, kw_only=True):
    token: Annotated[str, Meta(description="That of a caller, who has been authorised.")]
    skill: str | None = None


class Revoke(Body):
    grant: Annotated[
        str, Meta(description="A lease, or a grant that the agent holds, provides or delegated.")
    ]
    reason: str | None = None
    timeout: Timeout | None = None


class Prove(OfGrant):
    method: str
    url: str


class Call(OfGrant):
    tool: str
    arguments: Json = {}
    timeout: Annotated[float, Meta(gt=0, description="The seconds that it may take.")] | None = None
    wait: Wait = 0


class Advertise(Body):
    descriptor: Descriptor
    timeout: Timeout | None = None


class Authorize(Body):
    """Give `caller` if your transport verified that address, or `proof`, `method` and `url`."""

    token: str
    caller: str | None = None
    proof: str | None = None
    method: str | None = None
    url: str | None = None
    tool: str | None = None
    skill: str | None = None
    feature: str | None = None
    read: str | None = None
    write: str | None = None
    limits: dict[str, int | float] | None = None
    arguments: Json | None = None
    wait: Wait = 0


class Follow(Body):
    after: Annotated[str, Meta(description="An event's `cursor`, to resume after it.")] = ""


class Declaration(Body, kw_only=True):
    """A tool that the program serves."""

    name: str
    description: str = ""
    input_schema: Annotated[Json, Meta(description="A JSON Schema of the arguments, an object.")]
    paths: Annotated[
        dict[str, Literal["read", "write", "read_write", "text"]],
        Meta(description="What it does with each argument that is a path; `a.b` names a field."),
    ] = {}
    streams: bool = False


class Serve(Body):
    tools: list[Declaration]
    descriptor: Descriptor = {}
    no_files: Annotated[bool, Meta(description="No argument outside `paths` names a file.")] = False
    concurrency: Annotated[int, Meta(ge=1, le=256, description="The most calls at once.")] = 64


class Take(Body):
    wait: Poll = 30


class OfCall(Body):
    call: Annotated[str, Meta(description="The `id` of a call from `v1/take`.")]


class Reply(OfCall):
    """Either the `result`, or an `error` for the caller to read. A stream has no result."""

    result: Any = None
    error: str | None = None


class Yield(OfCall):
    item: Any


class Watch(OfCall):
    wait: Poll = 30


class Empty(Body):
    pass


class Granted(Struct):
    """For a lease, `id` is the lease's and the rest is its current grant's.

    `expires_at` is in Unix seconds. `address` is the holder's, as `v1/authorize` takes it.
    """

    id: str
    grant_id: str
    provider: str
    holder: str
    token: str
    decision: Decision
    expires_at: int
    address: str


class Matches(Struct):
    """The best providers first."""

    matches: list[Match]
    why: str | None
    """If there are none."""


class Tools(Struct):
    tools: list[Tool]


class Balances(Struct):
    balances: list[Balance]


class Proof(Struct):
    """`headers` has the token and the proof, as a gateway expects them."""

    proof: str
    headers: dict[str, str]


class Result(Struct):
    result: Any


class Item(Struct):
    item: Any


class End(Struct):
    """The last event of a stream that is complete."""

    done: Literal[True]


class Clearance(Struct):
    grant_id: str
    holder: str
    expires_at: int
    agreed: Agreement


class Work(Struct):
    """An authorised call that fits its tool's schema. `token` is held by the address `caller`."""

    id: str
    tool: str
    arguments: Json
    caller: str
    token: str


class Taken(Struct):
    """`call` is null if none came in time."""

    call: Work | None


class Watched(Struct):
    ended: bool


class Problem(Struct):
    """`code` is stable. `id` is that of a refused negotiation, or of a confirmation that is due."""

    code: str
    message: str
    id: str | UnsetType = UNSET
    decision: Decision | UnsetType = UNSET
    retry_after: float | UnsetType = UNSET


class Failure(Struct):
    error: Problem
