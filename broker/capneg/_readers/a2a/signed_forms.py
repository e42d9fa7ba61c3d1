"""The forms of a card that signers are known to sign.

A mistake here can only fail a good signature: the descriptor is built from the form that verified,
never from the card that the form was made of.
"""

from collections.abc import Iterator
from typing import Any, Final

from capneg._readers.foreign import camel_case

# A model maps each member to its own model: None for a plain value, [model] for a list, and
# {_ANY: model} for a mapping with free keys.
_ANY: Final = "*"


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
    """The fullest comes first."""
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
