"""Verify a card's detached JWS signatures, and describe only what they cover.

Only the user's keys count, and a key's type decides its algorithms. `jku`, `jwk`, `x5u`, `x5c` and
the unprotected header are never read.

Signers differ in which form of a card they sign, so each known form is tried. A mistake in a form
can only fail a good signature, since the descriptor is built from the form that verified.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Final, NamedTuple

import jwt
import rfc8785
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519, rsa
from cryptography.hazmat.primitives.serialization import load_pem_public_key
from jwt.utils import base64url_decode, base64url_encode

from capneg._readers.a2a_card import declared_kinds, members, read_card
from capneg._readers.files import read_text
from capneg._readers.foreign import Origin, camel_case, quoted
from capneg._readers.json_text import parse_json_file
from capneg_schemas.documents import MAX_NUMBER, NONE
from capneg_schemas.errors import InvalidInput

MAX_KEYS: Final = 256
MIN_RSA_BITS: Final = 2048
MIN_SECRET_BYTES: Final = 32

_CURVES: Final = {
    "secp256r1": "ES256",
    "secp384r1": "ES384",
    "secp521r1": "ES512",
    "secp256k1": "ES256K",
}
_PRIVATE_MEMBERS: Final = {"d", "p", "q", "dp", "dq", "qi", "oth"}
_PEM: Final = re.compile(r"-----BEGIN ([A-Z ]+)-----[\w+/=\s]*+-----END \1-----")
_UNUSABLE: Final = (jwt.PyJWTError, UnsupportedAlgorithm, ValueError, TypeError, LookupError)

MAX_SIGNATURES: Final = 16

# A model maps each member to its own model: None for a plain value, [model] for a list, and
# {_ANY: model} for a mapping with free keys.
_ANY: Final = "*"


class TrustedKey(NamedTuple):
    material: Any
    algorithms: tuple[str, ...]
    id: object = None

    def verifies(self, algorithm: str, message: bytes, signature: bytes) -> bool:
        name = "EdDSA" if algorithm.startswith("Ed") else algorithm
        return algorithm in self.algorithms and bool(
            jwt.get_algorithm_by_name(name).verify(message, self.material, signature)
        )


def read_keys(given: object) -> list[TrustedKey]:
    """From a JWKS, a JWK or PEM text, each by path or as it is, or from a list of those."""
    several = isinstance(given, Sequence) and not isinstance(given, str | bytes)
    listed = list(given) if isinstance(given, Sequence) and several else [given]
    keys = [key for entry in listed for key in _read_one(entry)]
    if not 0 < len(keys) <= MAX_KEYS:
        raise Origin("keys").error(f"must hold between 1 and {MAX_KEYS} keys")
    return keys


def _read_one(given: object) -> list[TrustedKey]:
    origin = Origin("keys")
    if isinstance(given, Mapping):
        found = _from_jwks(dict(given), origin)
    elif isinstance(given, str | os.PathLike):
        # Key text must never be taken for a path, which an error would quote.
        is_text = isinstance(given, str) and given.lstrip().startswith(("-----BEGIN", "{"))
        text, source = (str(given), "keys") if is_text else read_text(given)
        origin = Origin(source)
        if text.lstrip().startswith(("{", "[", "/")):
            found = _from_jwks(parse_json_file(text, source), origin)
        else:
            found = _from_pem(text, origin)
    else:
        raise origin.error(f"expected a path, a JWKS or a JWK, got {type(given).__name__}")
    if usable := [key for key in found if key.algorithms]:
        return usable
    raise origin.error(
        "has no key for verifying signatures: give a JWKS, a JWK or a PEM public key, of the type "
        f"EC, OKP, RSA ({MIN_RSA_BITS} bits or more) or oct ({MIN_SECRET_BYTES} bytes or more)"
    )


def _from_pem(text: str, origin: Origin) -> Iterator[TrustedKey]:
    for block in _PEM.finditer(text):
        if "PRIVATE" in block[1]:
            raise origin.error("is a private key; `openssl pkey -pubout` gives its public half")
        material: object
        try:
            if block[1] == "CERTIFICATE":
                # The rest of a chain are authorities, whom the user did not mean to trust here.
                material = x509.load_pem_x509_certificate(block[0].encode()).public_key()
                yield TrustedKey(material, _algorithms(material))
                return
            material = load_pem_public_key(block[0].encode())
        except _UNUSABLE:
            raise origin.error("has a PEM block that is no public key") from None
        yield TrustedKey(material, _algorithms(material))


def _from_jwks(data: object, origin: Origin) -> Iterator[TrustedKey]:
    listed = data.get("keys", data) if isinstance(data, dict) else data
    for jwk in origin.entries(listed, "keys", MAX_KEYS):
        if not isinstance(jwk, dict) or not _is_for_verifying(jwk):
            continue
        public = {key: jwk[key] for key in jwk.keys() - _PRIVATE_MEMBERS - {"alg"}}
        try:
            material = jwt.PyJWK(public).key
        except _UNUSABLE:
            continue  # A set may hold types that we do not know.
        allowed = _algorithms(material)
        if "alg" in jwk:
            allowed = tuple(name for name in allowed if name == jwk["alg"])
        yield TrustedKey(material, allowed, jwk.get("kid"))


def _is_for_verifying(jwk: dict[str, Any]) -> bool:
    operations = jwk.get("key_ops", ["verify"])
    return (
        jwk.get("use", "sig") == "sig" and isinstance(operations, list) and "verify" in operations
    )


def _algorithms(material: object) -> tuple[str, ...]:
    if isinstance(material, ed25519.Ed25519PublicKey):
        return ("EdDSA", "Ed25519")
    if isinstance(material, ed448.Ed448PublicKey):
        return ("EdDSA", "Ed448")
    if isinstance(material, ec.EllipticCurvePublicKey) and material.curve.name in _CURVES:
        return (_CURVES[material.curve.name],)
    if isinstance(material, rsa.RSAPublicKey) and material.key_size >= MIN_RSA_BITS:
        return ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512")
    if isinstance(material, bytes) and len(material) >= MIN_SECRET_BYTES:
        return ("HS256", "HS384", "HS512")
    return ()


class _Signature(NamedTuple):
    protected: bytes
    algorithm: str
    value: bytes
    keys: list[TrustedKey]

    def covers(self, payload: bytes) -> bool:
        message = b".".join((self.protected, payload))
        return any(key.verifies(self.algorithm, message, self.value) for key in self.keys)


def read_verified(card: dict[str, Any], origin: Origin, keys: object) -> dict[str, Any]:
    form = _verified_form(card, origin, read_keys(keys))
    fields = read_card(form, origin)
    quiet = Origin(origin.source, quiet=True)
    claimed = read_card(card, quiet)
    signed_kinds = set(declared_kinds(members(form, quiet), quiet))
    if claimed["options"].get("auth") != fields["options"].get("auth"):
        _narrow_auth(fields["options"], claimed["options"], signed_kinds, origin)
    if unused := signed_kinds.difference("+".join(fields["options"].get("auth", [])).split("+")):
        origin.warn(
            f"no requirement names its {min(unused)} scheme; some signers would not notice "
            "that one with no scopes was deleted"
        )
    if differing := [key for key in fields if fields[key] != claimed[key]]:
        origin.warn(
            f"the signature does not cover all that the card says of its {', '.join(differing)}; "
            "only the signed part is used"
        )
    return fields


def _narrow_auth(
    options: dict[str, Any], claimed: dict[str, Any], signed_kinds: set[str], origin: Origin
) -> None:
    """The SDK signs no requirement without scopes. Unsigned, one may narrow but never widen."""
    signed = [set(value.split("+")) for value in options.get("auth", [])]
    demands = [value for value in claimed.get("auth", []) if value != NONE]
    if not demands:
        return
    origin.warn("the signature does not cover all of the security requirements")
    options["auth"] = [
        value
        for value in demands
        if any(least <= set(value.split("+")) <= least | signed_kinds for least in signed)
    ]
    if not options["auth"]:
        raise origin.error(
            f"needs {' or '.join(demands)}, but its signature does not cover that; "
            "sign the card's own JSON, or give each scheme a description and a scope",
            code="bad_signature",
        )


def _verified_form(card: dict[str, Any], origin: Origin, keys: list[TrustedKey]) -> dict[str, Any]:
    entries = origin.entries(card.get("signatures"), "signatures", MAX_SIGNATURES)
    signatures, causes = [], []
    for entry in entries:
        try:
            signatures.append(_signature(entry, keys))
        except ValueError as error:
            causes.append(str(error))
    if signatures:
        for form, payload in _payloads(card):
            if any(signature.covers(payload) for signature in signatures):
                return form
        causes.insert(0, "the card was changed after signing, or another key signed it")
    problem = f"has no signature that verifies: {'; '.join(dict.fromkeys(causes))}"
    raise origin.error(
        problem if entries else "has no signature, but keys were given", code="bad_signature"
    )


def _signature(entry: Any, keys: list[TrustedKey]) -> _Signature:
    try:
        protected = entry["protected"].encode("ascii")
        header = parse_json_file(base64url_decode(protected).decode(), "the header")
        algorithm, key_id = header["alg"], header.get("kid")
        value = base64url_decode(entry["signature"])
    except (InvalidInput, ValueError, TypeError, LookupError, AttributeError):
        raise ValueError("one is not a JWS with 'protected', 'signature' and an 'alg'") from None
    if "crit" in header or header.get("b64", True) is not True:
        raise ValueError("one needs a JWS extension ('crit') that is not supported")
    named = [key for key in keys if None in (key.id, key_id) or key.id == key_id]
    if not named:
        raise ValueError(f"no given key has the id {quoted(key_id)}")
    fitting = [key for key in named if algorithm in key.algorithms]
    if not fitting:
        raise ValueError(f"no given key is for the algorithm {quoted(algorithm)}")
    return _Signature(protected, algorithm, value, fitting)


def _payloads(card: dict[str, Any]) -> Iterator[tuple[dict[str, Any], bytes]]:
    for form in signed_forms(card):
        try:
            yield form, base64url_encode(rfc8785.dumps(_with_doubles(form)))
        except (ValueError, OverflowError):
            continue  # It has no canonical bytes, so nobody signed it.


def _with_doubles(value: Any) -> Any:
    """RFC 8785 knows only doubles, so signers round a large integer to one."""
    if isinstance(value, dict):
        return {key: _with_doubles(member) for key, member in value.items()}
    if isinstance(value, list):
        return list(map(_with_doubles, value))
    return float(value) if isinstance(value, int) and abs(value) > MAX_NUMBER else value


def _plain(names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split())


_FLOWS: Final = {
    "authorizationCode": _plain("authorizationUrl tokenUrl refreshUrl scopes pkceRequired"),
    "clientCredentials": _plain("tokenUrl refreshUrl scopes"),
    "implicit": _plain("authorizationUrl refreshUrl scopes"),
    "password": _plain("tokenUrl refreshUrl scopes"),
    "deviceCode": _plain("deviceAuthorizationUrl tokenUrl refreshUrl scopes"),
}
_SCHEME: Final = {
    "apiKeySecurityScheme": _plain("description location name"),
    "httpAuthSecurityScheme": _plain("description scheme bearerFormat"),
    "oauth2SecurityScheme": _plain("description oauth2MetadataUrl") | {"flows": _FLOWS},
    "openIdConnectSecurityScheme": _plain("description openIdConnectUrl"),
    "mtlsSecurityScheme": _plain("description"),
}
_WRAPPERS: Final = dict(
    zip(("apiKey", "http", "oauth2", "openIdConnect", "mutualTLS"), _SCHEME, strict=True)
)
_REQUIREMENTS: Final = {"securityRequirements": [{"schemes": {_ANY: _plain("list")}}]}
_CARD: Final = {
    **_plain("name description version documentationUrl iconUrl"),
    **_plain("defaultInputModes defaultOutputModes"),
    **_REQUIREMENTS,
    "supportedInterfaces": [_plain("url protocolBinding protocolVersion tenant")],
    "provider": _plain("url organization"),
    "capabilities": _plain("streaming pushNotifications extendedAgentCard")
    | {"extensions": [_plain("uri description required params")]},
    "securitySchemes": {_ANY: _SCHEME},
    "skills": [_plain("id name description tags examples inputModes outputModes") | _REQUIREMENTS],
}
# The members that are required, or whose presence counts, and so stay even at their default.
_ALWAYS_KEPT: Final = {
    *_plain("name version supportedInterfaces capabilities defaultInputModes defaultOutputModes"),
    *_plain("skills id tags url protocolBinding protocolVersion organization scopes flows"),
    *_plain("documentationUrl iconUrl streaming pushNotifications extendedAgentCard"),
    *_SCHEME,
}


def signed_forms(card: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The forms of the card that signers are known to sign, the fullest first."""
    raw = {key: value for key, value in card.items() if key != "signatures"}
    yield raw
    # The specification's form does not say what becomes of members that it does not define.
    yield _without_defaults(raw, _CARD, keep_unknown=True)
    yield _without_defaults(raw, _CARD, keep_unknown=False)
    # The Python SDK's form.
    yield _without_empties(_without_defaults(_upgraded(raw), _CARD, keep_unknown=False)) or {}


def _without_defaults(value: Any, model: Any, *, keep_unknown: bool) -> Any:
    def inner(member: Any, its_model: Any) -> Any:
        return _without_defaults(member, its_model, keep_unknown=keep_unknown)

    if isinstance(model, list) and isinstance(value, list):
        return [inner(entry, model[0]) for entry in value]
    if not (isinstance(model, dict) and isinstance(value, dict)):
        return value
    if _ANY in model:
        return {key: inner(member, model[_ANY]) for key, member in value.items()}
    kept = {}
    for key, member in value.items():
        name = camel_case(key)
        stays = name in _ALWAYS_KEPT or (name == "description" and model.keys() & {"skills", "id"})
        if member is None or not (member or stays):
            continue
        if name in model:
            kept[name] = inner(member, model[name])
        elif keep_unknown:
            kept[key] = member
    return kept


def _without_empties(value: Any) -> Any:
    if isinstance(value, dict):
        pairs = ((key, _without_empties(member)) for key, member in value.items())
        return {key: member for key, member in pairs if member is not None} or None
    if isinstance(value, list):
        return [entry for entry in map(_without_empties, value) if entry is not None] or None
    return None if value == "" else value


def _upgraded(old: dict[str, Any]) -> dict[str, Any]:
    """With the members of 0.x moved to where 1.0 has them."""
    card = _with_requirements(old)
    if old.get("supportsAuthenticatedExtendedCard"):
        card["capabilities"] = {"extendedAgentCard": True} | _object(old.get("capabilities"))
    if old.get("url") and "supportedInterfaces" not in old:
        main = {"url": old["url"], "transport": old.get("preferredTransport", "JSONRPC")}
        card["supportedInterfaces"] = [
            {
                "url": interface.get("url"),
                "protocolBinding": interface.get("transport"),
                "protocolVersion": old.get("protocolVersion", "0.3.0"),
            }
            for interface in (main, *_objects(old.get("additionalInterfaces")))
        ]
    card["skills"] = [_with_requirements(skill) for skill in _objects(old.get("skills"))]
    if schemes := _object(old.get("securitySchemes")):
        card["securitySchemes"] = {key: _wrapped(_object(schemes[key])) for key in schemes}
    return card


def _with_requirements(old: dict[str, Any]) -> dict[str, Any]:
    requirements = [
        {"schemes": {name: {"list": scopes} for name, scopes in entry.items()}}
        for entry in _objects(old.get("security"))
    ]
    return {"securityRequirements": requirements} | old


def _wrapped(scheme: dict[str, Any]) -> dict[str, Any]:
    wrapper = _WRAPPERS.get(str(scheme.get("type")))
    if wrapper is None:
        return scheme
    moved = {"location": scheme["in"]} if "in" in scheme else {}
    # 1.0 has room for one flow.
    flows = _object(scheme.get("flows"))
    if chosen := next((name for name in _FLOWS if flows.get(name) is not None), None):
        moved["flows"] = {chosen: flows[chosen]}
    return {wrapper: scheme | moved}


def _object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _objects(value: object) -> list[dict[str, Any]]:
    return list(map(_object, value)) if isinstance(value, list) else []
