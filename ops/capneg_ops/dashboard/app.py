"""Serve the dashboard."""

import contextlib
from collections.abc import AsyncIterator

from capneg._gateway import Listener
from capneg_ops.admin.control import Control
from capneg_ops.dashboard.overview import Overview
from capneg_ops.dashboard.routes import build_application
from capneg_ops.dashboard.traffic import Traffic


@contextlib.asynccontextmanager
async def serving_dashboard(
    control: Control, traffic: Traffic, listener: Listener, token: str
) -> AsyncIterator[None]:
    overview = Overview(control.store, traffic)
    async with listener.serving(build_application(control, overview, token, listener.url)):
        yield
