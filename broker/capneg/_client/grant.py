"""A grant in the hands of its requester."""

import secrets
import time
from dataclasses import dataclass, field

from capneg._client.inputs import check_texts
from capneg_schemas.decision import Decision
from capneg_schemas.errors import InvalidInput
from capneg_schemas.grant import sign_proof
from capneg_schemas.signing import PrivateKey


@dataclass(frozen=True, kw_only=True)
class Grant:
    """What `Agent.negotiate` returns."""

    id: str
    provider: str
    holder: str = ""
    """The agent that may use it: the requester, or its delegate."""
    token: str = field(repr=False)
    """A compact JWS, for the provider."""
    decision: Decision = field(repr=False, compare=False)
    expires_at: int
    """Unix seconds."""
    cached: bool
    """Whether the decision came from the cache. The grant is new either way."""
    _key: PrivateKey | None = field(repr=False, compare=False)

    def proof(self, method: str, url: str) -> str:
        """A fresh DPoP proof (RFC 9449) that one HTTP request comes from the grant's holder."""
        if self._key is None:
            raise InvalidInput(f"only {self.holder} can prove that it holds this: use its `proof`")
        return fresh_proof(self.token, self._key, method, url)

    def headers(self, method: str, url: str) -> dict[str, str]:
        """The token and a fresh proof, as a gateway expects them with one HTTP request."""
        return {"Authorization": f"DPoP {self.token}", "DPoP": self.proof(method, url)}


def fresh_proof(token: str, key: PrivateKey, method: str, url: str) -> str:
    check_texts(method=method, url=url)
    nonce = secrets.token_urlsafe(16)
    return sign_proof(token, key, method, url, now=int(time.time()), nonce=nonce)
