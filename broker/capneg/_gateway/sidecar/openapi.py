"""Describe the routes in OpenAPI 3.1, from the table and the types that serve them."""

import inspect
from collections.abc import Callable
from importlib.metadata import version
from typing import Any, Final, get_args

import msgspec

from capneg._gateway.sidecar.bodies import Failure, Json
from capneg._gateway.sidecar.routes import ROUTES, Route
from capneg._upstream import EVENT_STREAM

_FAILURES: Final = {
    "400": "Bad input.",
    "403": "A refusal or a denial.",
    "500": "A fault in the sidecar, whose log has the cause.",
    "502": "The tool ran and failed.",
    "503": "Unavailable for now.",
}
_ABOUT: Final = (
    "One capneg agent, for a program that has only HTTP. "
    "The paths follow the base URL that `capneg sidecar` prints, which holds a secret."
)


def describe() -> Json:
    kinds: list[Any] = [Failure]
    for route in ROUTES.values():
        kinds += route.body, *_answers(route)
    references, schemas = msgspec.json.schema_components(
        kinds, ref_template="#/components/schemas/{name}"
    )
    schema_of = dict(zip(kinds, references, strict=True)).__getitem__
    failures = {
        status: {"description": text, "content": _content(schema_of(Failure))}
        for status, text in _FAILURES.items()
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "capneg sidecar", "version": version("capneg"), "description": _ABOUT},
        # Relative to this document, which can then be saved without the secret.
        "servers": [{"url": "."}],
        "paths": {
            f"/{path}": {route.method.lower(): _operation(path, route, schema_of)}
            for path, route in ROUTES.items()
        },
        "components": {"schemas": schemas, "responses": failures},
    }


def _answers(route: Route) -> tuple[Any, ...]:
    return get_args(route.answer) or (route.answer,)


def _operation(path: str, route: Route, schema_of: Callable[[Any], Json]) -> Json:
    if route.streams:
        event = {"anyOf": [*map(schema_of, _answers(route)), schema_of(Failure)]}
        about = "Server-sent events. The schema is that of each event's `data`, which is JSON."
        answer = {"description": about, "content": _content(event, EVENT_STREAM)}
    else:
        answer = {"description": "Done.", "content": _content(schema_of(route.answer))}
    failures = {status: {"$ref": f"#/components/responses/{status}"} for status in _FAILURES}
    operation: Json = {
        "operationId": path.rpartition("/")[2],
        "summary": inspect.getdoc(route.run) or "",
        "responses": {"200": answer, **failures},
    }
    if route.method == "GET":
        operation["parameters"] = [
            {"name": each.name, "in": "query", "schema": msgspec.json.schema(each.type)}
            for each in msgspec.structs.fields(route.body)
        ]
    else:
        operation["requestBody"] = {"required": True, "content": _content(schema_of(route.body))}
    return operation


def _content(schema: Json, media_type: str = "application/json") -> Json:
    return {media_type: {"schema": schema}}
