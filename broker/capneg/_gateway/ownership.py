"""An endpoint says which provider it belongs to, so that no other can pass it off as its own."""

from typing import Final

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from capneg._client import Agent

OWNER_PATH: Final = "/.well-known/capneg-provider"
"""Beneath the endpoint's own path, as one host may serve several providers."""


def owner_route(agent: Agent, endpoint_path: str) -> Route:
    async def owner(_: Request) -> Response:
        return JSONResponse({"issuer": agent.issuer, "agent": agent.name})

    return Route(endpoint_path.rstrip("/") + OWNER_PATH, owner)
