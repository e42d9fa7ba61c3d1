# SHIM
# ruff: noqa
from capneg_workers.telemetry.logs import JsonFormatter as JsonFormatter
from logging import StreamHandler as JsonLog
from capneg_workers import REDACTED as REDACTED
from capneg_workers import names_a_secret as names_a_secret
from capneg_workers import redact as redact
from capneg_workers import secrets_in as secrets_in
from capneg_workers import start_json_logs as start_json_logs

__all__ = [
    "JsonFormatter",
    "JsonLog",
    "REDACTED",
    "names_a_secret",
    "redact",
    "secrets_in",
    "start_json_logs",
]
