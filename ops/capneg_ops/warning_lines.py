"""Show what is logged as lines on standard error, unless a service sets up logging of its own."""

import logging
import sys


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(f"capneg: warning: {record.getMessage()}", file=sys.stderr)


def _is_news(record: logging.LogRecord) -> bool:
    # asyncio says this whenever a connection ends that nats-py had upgraded to TLS.
    return not str(record.msg).startswith("returning true from eof_received()")


def install() -> None:
    logging.lastResort = _Warnings(logging.WARNING)
    logging.getLogger("asyncio").addFilter(_is_news)
