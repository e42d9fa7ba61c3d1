"""Serve the dashboard."""

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path

from capneg._gateway import Listener
from capneg_ops.admin.control import Control
from capneg_ops.dashboard.overview import Overview
from capneg_ops.dashboard.routes import build_application


@contextlib.asynccontextmanager
async def serving_dashboard(
    control: Control, listener: Listener, token: str, deployment: Path | None
) -> AsyncIterator[None]:
    async with (
        contextlib.aclosing(Overview(control.store)) as overview,
        listener.serving(build_application(control, overview, token, listener.url, deployment)),
    ):
        yield
