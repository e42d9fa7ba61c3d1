"""A grant as the authority, verified with no broker. No revocation is seen."""

import os
import shlex
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from capneg._client import unverified_claims, verified_claims
from capneg._hook.authority import Authority
from capneg._hook.settings import is_content
from capneg._readers import parse_json_file, read_text
from capneg_schemas.errors import Denied, InvalidInput
from capneg_schemas.grant import LONGEST_LIFE, Claims
from capneg_schemas.signing import PublicKey

if TYPE_CHECKING:
    from capneg._ledger import Account
    from capneg_schemas.calls import Dues
    from capneg_schemas.decision import AgreedBudget


class SavedKeys:
    suffix = ".grant"

    def __init__(self, jwks: str) -> None:
        self._keys = _read_jwks(jwks)
        self._provider: str | None = None
        self._claims: dict[str, Claims] = {}

    def verify(self, where: str, subagent: str | None) -> Authority:
        claims = verified_claims(read_token(where), self._keys)
        self._provider = self._provider or claims.aud
        if claims.aud != self._provider:
            raise Denied("the subagent's grant is for another provider", code="wrong_provider")
        if time.time() >= min(claims.exp, claims.iat + LONGEST_LIFE):
            raise Denied("the grant has expired", code="expired")
        if claims.agreed is None:
            problem = "the agreement is too large for its token: give --creds, to load it"
            raise Denied(problem, code="not_loaded")
        self._claims[where] = claims
        return Authority.of(claims.agreed)._replace(is_delegated=bool(claims.ancestors))

    def settle(self, tool: str, arguments: object, owed: Mapping[str, "Dues"]) -> bool:
        from capneg._ledger import Ledger

        charges, flags = [], {}
        for where, dues in owed.items():
            for budget in dues.budgets:
                for account in _accounts(self._claims[where], budget):
                    charges.append((account, dues._replace(budgets=(budget,))))
                    flags[account] = f"--token {_as_typed(where)}"
        Ledger().spend(tool, charges, reset_flags=flags)
        return any(dues.needs_confirmation for dues in owed.values())

    def finish(self, used: list[tuple[str, str]], denial: str | None) -> None:
        pass


def budgets_of_token(where: str) -> list[tuple["Account", "AgreedBudget"]]:
    """For the user to look at, so the token is not verified."""
    claims = unverified_claims(read_token(where))
    budgets = claims.agreed.budgets if claims.agreed else ()
    return [(account, budget) for budget in budgets for account in _accounts(claims, budget)]


def _accounts(claims: Claims, budget: "AgreedBudget") -> list["Account"]:
    """A token names its ancestors, but neither their holders nor the grant that it renews.

    So a lease's budget is charged twice: to the holder, which a renewal keeps, and to the grant
    that states it, which its descendants know.
    """
    from capneg._ledger import Account

    pair = " ".join((claims.iss, *(budget.pair or (claims.sub, claims.aud))))
    if budget.per:
        return [Account(pair, "any grant")]
    grant = (claims.jti, *reversed(claims.ancestors))[min(budget.inherited, len(claims.ancestors))]
    return [Account(pair, f"held by {claims.sub}"), Account(claims.iss, f"grant {grant}")]


def _as_typed(where: str) -> str:
    """The model reads a denial, so the token's text stays out of it."""
    if not is_content(where):
        return shlex.quote(where)
    return '"$CAPNEG_GRANT"' if os.environ.get("CAPNEG_GRANT") == where else "TEXT_OF_THE_TOKEN"


def read_token(where: str) -> str:
    return (where if is_content(where) else read_text(where)[0]).strip()


def _read_jwks(path: str) -> dict[str, PublicKey]:
    data = parse_json_file(*read_text(path))
    try:
        keys = [PublicKey(key["x"]) for key in data["keys"] if key.get("crv") == "Ed25519"]
    except (AttributeError, LookupError, TypeError, ValueError):
        keys = []
    if not keys:
        raise InvalidInput("is not a JWKS with an Ed25519 key", source=path)
    return {key.thumbprint: key for key in keys}
