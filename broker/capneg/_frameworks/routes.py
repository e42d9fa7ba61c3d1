"""Which of a Starlette or FastAPI application's routes will serve a request, and what it needs.

The application's own routers choose the route. A declaration only names one: it is never matched
against a request, so the order and the overlap of declarations mean nothing.
"""

import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from typing import Any, Final, NamedTuple

from starlette.applications import Starlette
from starlette.routing import Host, Match, Mount, Router, WebSocketRoute
from starlette.types import Scope

from capneg_schemas.errors import InvalidInput

ITEMS: Final = ("tool", "skill", "feature")

_METHODS: Final = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "WEBSOCKET")
_REST: Final = "/{path}"
"""Whatever is beneath the prefix of a frontend, or of a mount whose routes cannot be seen."""
_NO_ROUTE: Final = "*"
"""What a router answers by itself: a 404, a 405 or a redirect."""


class Access(Enum):
    PUBLIC = "needs no grant"
    HANDLER = "its handler authorises"


Needs = Mapping[str, str] | Access | None


class Choice(NamedTuple):
    """What one router does with a request."""

    methods: tuple[str, ...]
    """Those of the declarations that can open it, the closest first."""
    shape: str | None
    """None for a route of a kind that has no path."""


class _Served(NamedTuple):
    shape: str
    methods: Iterable[str]
    handler: object
    is_opaque: bool = False
    """Whether it is an application whose routes cannot be seen."""


class Routes:
    def __init__(self, declared: Mapping[str, object]) -> None:
        self._needs: dict[tuple[str, str], Needs] = {}
        self._written: dict[tuple[str, str], str] = {}
        for route, needs in declared.items():
            key = _read_key(route)
            if key in self._needs:
                problem = f"{route!r} and {self._written[key]!r} are the same route"
                raise InvalidInput(problem, field="routes")
            self._needs[key], self._written[key] = _read_needs(route, needs), route

    def require_served(self, router: Router | None) -> None:
        served = list(_served(router, ""))
        opaque = [each.shape for each in served if each.is_opaque]
        for (method, shape), route in self._written.items():
            needs = self._needs[method, shape]
            alike = [each for each in served if each.shape == shape]
            named = {id(each.handler) for each in alike if method in each.methods}
            if method == "HEAD" and not named:  # FastAPI gives it to a GET route.
                named = {id(each.handler) for each in alike if "GET" in each.methods}
            if len(named) > 1 and needs is not Access.HANDLER:
                problem = f"{route!r} names several routes: remove all but one, or make it HANDLER"
                raise InvalidInput(problem, field="routes")
            if named or shape == _NO_ROUTE:
                continue
            around = [each for each in opaque if shape.startswith(each.removesuffix("{path}"))]
            if "{" in shape or not around:
                problem = f"{route!r} is no route of the application"
                if around:
                    problem += ": where its routes cannot be seen, give a path with no parameter, "
                    problem += "or the mount's prefix and /{path:path}"
                elif shape.endswith(_REST):
                    problem += f": for what matches no route, write '{method} {_NO_ROUTE}'"
                raise InvalidInput(problem, field="routes")
            # The application may take `/a//b` for `/a/b`, and the whole mount's terms would apply.
            # A request goes to the first mount that matches it.
            if (method, around[0]) in self._needs and needs is not Access.PUBLIC:
                problem = f"{route!r} can only be PUBLIC, as its whole mount is declared too"
                raise InvalidInput(problem, field="routes")

    def resolve(
        self, router: Router | None, scope: Scope
    ) -> tuple[Needs, list[tuple[Router, Choice]]]:
        """Also gives the routers on the way, and what each is to choose."""
        prefix, way = "", []
        while router:
            choice, route, scope = choose(router, scope)
            way.append((router, choice))
            if choice.shape is None:
                return None, way
            prefix = _NO_ROUTE if choice.shape == _NO_ROUTE else prefix + choice.shape
            if not _is_mount(route):
                return self._first(choice.methods, [prefix]), way
            router = router_of(route.app)
        path = within_root(scope["path"], scope)
        literal = [] if "{" in path else [prefix + path]
        return self._first(_methods(scope, None), [*literal, prefix + _REST]), way

    def _first(self, methods: Iterable[str], shapes: list[str]) -> Needs:
        keys = ((method, shape) for shape in shapes for method in methods)
        return next((self._needs[key] for key in keys if key in self._needs), None)


def router_of(app: object) -> Router | None:
    """Behind any middleware that keeps what it wraps as `app`, as is the custom."""
    while app is not None and not isinstance(app, Router):
        app = app.router if isinstance(app, Starlette) else getattr(app, "app", None)
    return app


def choose(router: Router, scope: Scope) -> tuple[Choice, Any, Scope]:
    """Also gives the route, and the scope that it will be called with."""
    partial = []
    for outer in router.routes:
        if (best := outer.matches(dict(scope))[0]) == Match.NONE:
            continue
        for route in _flattened([outer]):
            match, changes = route.matches(dict(scope))
            if match == best == Match.FULL:
                return _choice(route, scope), route, {**scope, **changes}
            if match == Match.PARTIAL:
                partial.append(route)
        if best == Match.FULL:
            return Choice((), None), None, scope
    # The first is given the request, and answers 405 only if it is the method that differs.
    if partial and scope.get("method") in (getattr(partial[0], "methods", None) or _METHODS):
        return _choice(partial[0], scope), None, scope
    # The answer is 405, unless FastAPI gives a HEAD request to a GET route.
    for route in partial:
        if "GET" in (choice := _choice(route, scope)).methods[1:]:
            return choice, None, scope
    paths = [
        path
        for path, each in ([] if partial else _frontends(router))
        if each.matches_with_path(dict(scope), path or "/")[0] == Match.FULL
    ]
    shape = max(paths, key=len) + _REST if paths else _NO_ROUTE
    return Choice(_methods(scope, None), shape), None, scope


def within_root(path: str, scope: Scope) -> str:
    root = scope.get("root_path", "")
    return path.removeprefix(root) if path == root or path.startswith(f"{root}/") else path


def _choice(route: Any, scope: Scope) -> Choice:
    endpoint = getattr(route, "endpoint", None)
    has_own_head = isinstance(endpoint, type) and hasattr(endpoint, "head")
    served = {"HEAD"} if has_own_head else getattr(route, "methods", None)
    return Choice(_methods(scope, served), _shape_of(route))


def _methods(scope: Scope, served: set[str] | None) -> tuple[str, ...]:
    """GET's declaration opens HEAD only where one handler serves both."""
    method = scope.get("method", "WEBSOCKET")
    return ("HEAD", "GET") if method == "HEAD" and "GET" in (served or {"GET"}) else (method,)


def _flattened(routes: Iterable[Any]) -> Iterable[Any]:
    """FastAPI keeps an included router as one route, with no path."""
    flatten: Any = getattr(sys.modules.get("fastapi.routing"), "iter_route_contexts", iter)
    return list(flatten(routes))


def _is_mount(route: Any) -> bool:
    return isinstance(getattr(route, "original_route", route), Mount | Host)


def _frontends(router: Router) -> Iterator[tuple[str, Any]]:
    """FastAPI keeps them apart from its routes, and tries them last, the longest path first."""
    for group in getattr(router, "_iter_low_priority_routes", tuple)():
        for each in getattr(group, "original_route", group).routes:
            yield (getattr(group, "frontend_prefix", "") + each.path).rstrip("/"), each


def _served(router: Router | None, prefix: str, mount: object = None) -> Iterator[_Served]:
    if router is None:
        yield _Served(prefix + _REST, _METHODS, mount, is_opaque=True)
        return
    for route in _flattened(router.routes):
        if (shape := _shape_of(route)) is None:
            continue
        own = getattr(route, "original_route", route)
        if _is_mount(route):
            yield from _served(router_of(route.app), prefix + shape, own.app)
        else:
            any_method = _METHODS[-1:] if isinstance(own, WebSocketRoute) else _METHODS[:-1]
            methods = getattr(route, "methods", None) or any_method
            yield _Served(prefix + shape, methods, getattr(own, "endpoint", own))
    for path, each in _frontends(router):
        yield _Served(prefix + path + _REST, ("GET", "HEAD"), each)


def _shape_of(route: Any) -> str | None:
    if isinstance(getattr(route, "original_route", route), Host):
        return _shape(f"//{route.host}")
    path = getattr(route, "path", None)
    return None if path is None else _shape(path)


def _shape(path: str) -> str:
    """With each parameter's converter in place of its name."""
    return re.sub(r"\{\w+(?::(\w+))?\}", lambda found: f"{{{found[1] or 'str'}}}", path)


def _read_key(route: str) -> tuple[str, str]:
    method, _, path = route.partition(" ")
    if method not in _METHODS or not (path.startswith("/") or path == _NO_ROUTE):
        problem = f"{route!r} must be one of {', '.join(_METHODS)}, a space, and a path or *"
        raise InvalidInput(problem, field="routes")
    return method, _shape(path)


def _read_needs(route: str, needs: object) -> Needs:
    items = {"tool": needs} if isinstance(needs, str) else needs
    if isinstance(items, Access) or (
        isinstance(items, Mapping)
        and items
        and all(kind in ITEMS and isinstance(name, str) for kind, name in items.items())
    ):
        return items
    problem = f"{route!r} must map to a tool's name, {{'skill': name}}, HANDLER or PUBLIC"
    raise InvalidInput(problem, field="routes")
