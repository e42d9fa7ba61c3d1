"""A client of the sidecar that holds every answer to the sidecar's own OpenAPI document."""

import contextlib
import json

import httpx
from jsonschema import Draft202012Validator

from capneg._gateway import LocalListener, serve_sidecar
from tests.support.waiting import PATIENCE


class Client:
    def __init__(self, http, url, document):
        self.http = http
        self.url = url
        self.document = document

    async def post(self, route, status=200, **body):
        """The answer, or for a failure its `error`."""
        response = await self.http.post(f"{self.url}v1/{route}", json=body)
        assert response.status_code == status, response.text
        operation = self.document["paths"][f"/v1/{route}"]["post"]
        if status == 200:
            self._validate(operation["requestBody"], body)
            self._validate(operation["responses"]["200"], response.json())
            return response.json()
        assert str(status) in operation["responses"]
        self._validate(self.document["components"]["responses"][str(status)], response.json())
        return response.json()["error"]

    async def grant(self, provider, *tools, **more):
        request = {"require": {"tools": list(tools), **more}}
        return await self.post("negotiate", provider=provider, request=request)

    @contextlib.asynccontextmanager
    async def stream(self, route, **body):
        ((method, operation),) = self.document["paths"][f"/v1/{route}"].items()
        given = {"params" if method == "get" else "json": body}

        async def events(response):
            async for line in response.aiter_lines():
                if line.startswith("data: "):
                    event = json.loads(line.removeprefix("data: "))
                    self._validate(operation["responses"]["200"], event, "text/event-stream")
                    yield event

        async with self.http.stream(method, f"{self.url}v1/{route}", **given) as response:
            assert response.status_code == 200, await response.aread()
            async with contextlib.aclosing(events(response)) as reading:
                yield reading

    def _validate(self, described, value, media_type="application/json"):
        schema = described["content"][media_type]["schema"]
        Draft202012Validator(schema | {"components": self.document["components"]}).validate(value)


@contextlib.asynccontextmanager
async def client_of(url):
    async with httpx.AsyncClient(trust_env=False, verify=False, timeout=PATIENCE) as http:
        yield Client(http, url, (await http.get(f"{url}openapi.json")).json())


@contextlib.asynccontextmanager
async def sidecar_of(agent):
    async with (
        serve_sidecar(agent, LocalListener(("127.0.0.1", 0))) as url,
        client_of(url) as client,
    ):
        client.name = agent.name
        yield client
