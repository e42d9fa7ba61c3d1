"""The `.creds` files: all that an agent, a worker, an archiver or an operator needs to connect."""

from msgspec import Struct

from capneg_schemas.encoding import Stored
from capneg_schemas.errors import Denied
from capneg_schemas.operators import OperatorRecord
from capneg_schemas.signing import PrivateKey, PublicKey


class RelayedUser(Struct, frozen=True):
    """A named operator, and the public key of its NATS user."""

    operator: str
    key: str


class BusAccess(Struct, frozen=True):
    """A NATS user. Its key signs whatever a server asks it to, so it is used for nothing else."""

    url: str
    jwt: str
    seed: str
    ca: str | None = None
    relayed: RelayedUser | None = None
    """If it reaches JetStream only through the controller."""

    def __repr__(self) -> str:
        return f"BusAccess(url={self.url!r})"


class BrokerIdentity(Struct, frozen=True):
    """The broker's name, and the public keys that its replies and grants are signed with."""

    issuer: str
    keys: tuple[str, ...]

    def __post_init__(self) -> None:
        for key in self.keys:
            PublicKey(key)


class Credentials(Stored, frozen=True, tag_field="kind"):
    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"


class AgentCredentials(Credentials, frozen=True, tag="agent"):
    """`private_key` is null for an agent that was enrolled with its own public key."""

    name: str
    public_key: str
    private_key: str | None
    bus: BusAccess
    broker: BrokerIdentity
    earlier_keys: tuple[str, ...] = ()
    """Private keys from before a rotation, for proofs of the grants that were bound to them."""
    instance: str | None = None
    """The id of an instance. Its credentials end at `expires_at`, in Unix seconds."""
    expires_at: int | None = None

    def __post_init__(self) -> None:
        for seed in (self.private_key, *self.earlier_keys):
            if seed is not None:
                PrivateKey(seed)


class WorkerCredentials(Credentials, frozen=True, tag="worker"):
    """Two NATS users, so that the one which answers agents cannot reach JetStream."""

    issuer: str
    signing_key: str
    bus: BusAccess
    store: BusAccess
    redis_url: str
    later_keys: tuple[str, ...] = ()
    """From rotations. `signing_key` is the oldest, which all agents trust, and signs replies."""

    def __post_init__(self) -> None:
        for seed in (self.signing_key, *self.later_keys):
            PrivateKey(seed)


class ArchiverCredentials(Credentials, frozen=True, tag="archiver"):
    """`seal` is the private key that it signs segments with."""

    issuer: str
    seal: str
    store: BusAccess

    def __post_init__(self) -> None:
        PrivateKey(self.seal)


class NamedOperator(Struct, frozen=True):
    """`private_key` signs its orders. The audit is verified with `seals` and `archivers`."""

    name: str
    private_key: str
    issued_at: int
    seals: tuple[str, ...]
    archivers: tuple[str, ...]

    def __post_init__(self) -> None:
        PrivateKey(self.private_key)

    def __repr__(self) -> str:
        return f"NamedOperator(name={self.name!r})"


class OperatorCredentials(Credentials, frozen=True, tag="operator"):
    """`account_key` signs the NATS users of new agents. It is empty unless they are root's."""

    account_key: str
    store: BusAccess
    broker: BrokerIdentity
    account: str | None = None
    """The NATS account that `account_key` signs for, if it is not that key's own."""
    agent_url: str | None = None
    """Where agents reach NATS, if not where the operator does."""
    named: NamedOperator | None = None
    archiver_salt: str = ""
    """A new one gives the archiver a new seal."""

    def require_root(self, what: str) -> None:
        if self.named:
            problem = f"{what} needs the folder's own operator.creds, which are root's"
            raise Denied(f"{problem}; no role of {self.named.name} would do", code="forbidden")


class AccountAuthority(Struct, frozen=True):
    """What it takes to change the deployment's account in NATS."""

    key: str
    """Signs the account's JWT."""
    system: BusAccess
    """A user of the system account, which may read and replace that JWT."""
    account: str
    signing_keys: tuple[str, ...]
    generation: int
    """It counts the changes of `signing_keys`."""
    services: tuple[str, ...]
    """The users that a controller needs. They end only with the key that signed them."""

    def __repr__(self) -> str:
        return f"AccountAuthority(account={self.account!r})"


class ControllerCredentials(Credentials, frozen=True, tag="controller"):
    """Two NATS users, so that `bus`, which answers others, cannot reach JetStream."""

    root: OperatorCredentials
    bus: BusAccess
    authority: AccountAuthority | None = None
    """Null where NATS has an operator of its own."""
    operators: tuple[OperatorRecord, ...] = ()
    """Made by `capneg setup`, which cannot reach the store."""
