"""Where guards' reports are filed in the log of calls."""

from capneg_schemas.wire import Report
from capneg_workers.store.layout import CALL_SUBJECT


def reports_of(provider: str) -> str:
    """The subject of every report that has a denied call or a lost one."""
    return f"{CALL_SUBJECT}.{provider}"


def subject_of_report(report: Report) -> str:
    """Most have only allowed calls. Those are kept apart, for a search for denials to skip."""
    is_plain = not report.lost and all(call.denied is None for call in report.calls)
    return reports_of(report.agent) + (".allowed" if is_plain else "")
