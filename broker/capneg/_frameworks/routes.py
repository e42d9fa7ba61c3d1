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
from starlette.routing import Host, Match, Mount, Router
from starlette.types import Scope

from capneg_schemas.errors import InvalidInput

ITEMS: Final = ("tool", "skill", "feature")

_METHODS: Final = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "WEBSOCKET")
_REST: Final = "/{path}"
"""Whatever is beneath a prefix and is no route: files, a foreign application, a redirect, a 404."""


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
        served = list(_shapes(router, ""))
        shapes = {shape for shape, _ in served}
        opaque = [shape for shape, is_opaque in served if is_opaque]
        for (method, shape), route in self._written.items():
            if shape in shapes:
                continue
            around = [each for each in opaque if shape.startswith(each.removesuffix("{path}"))]
            if "{" in shape or not around:
                problem = f"{route!r} is no route of the application"
                if around:
                    problem += ": where its routes cannot be seen, give a path with no parameter, "
                    problem += "or the mount's prefix and /{path:path}"
                raise InvalidInput(problem, field="routes")
            # The application may take `/a//b` for `/a/b`, and the whole mount's terms would apply.
            is_covered = any((method, each) in self._needs for each in around)
            if is_covered and self._needs[method, shape] is not Access.PUBLIC:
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
            prefix += choice.shape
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
    # The answer is 405, unless FastAPI gives a HEAD request to a GET route.
    choices = [_choice(route, scope) for route in partial]
    unrouted = Choice(_methods(scope, None), _REST)
    return max(choices, key=lambda each: len(each.methods), default=unrouted), None, scope


def within_root(path: str, scope: Scope) -> str:
    root = scope.get("root_path", "")
    return path.removeprefix(root) if path == root or path.startswith(f"{root}/") else path


def _choice(route: Any, scope: Scope) -> Choice:
    return Choice(_methods(scope, getattr(route, "methods", None)), _shape_of(route))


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


def _shapes(router: Router | None, prefix: str) -> Iterator[tuple[str, bool]]:
    """Each, and whether it stands for an application whose routes cannot be seen."""
    yield prefix + _REST, router is None
    for route in _flattened(router.routes) if router else ():
        if (shape := _shape_of(route)) is None:
            continue
        if _is_mount(route):
            yield from _shapes(router_of(route.app), prefix + shape)
        else:
            yield prefix + shape, False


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
    if method not in _METHODS or not path.startswith("/"):
        problem = f"{route!r} must be one of {', '.join(_METHODS)}, a space and a path"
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
