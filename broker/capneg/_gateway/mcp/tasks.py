"""The tasks that one session has started. Each stays with the terms that it began under."""

from typing import Final

from capneg._gateway.jsonrpc import INVALID_PARAMS, Fault, Message
from capneg._gateway.permit import Permit, same_terms
from capneg_schemas.decision import Agreement

_MOST_TASKS: Final = 10_000


class Tasks:
    def __init__(self) -> None:
        self._terms: dict[str, Agreement] = {}

    def note(self, result: Message, permit: Permit) -> None:
        """From the result of a call, which may be a task."""
        task = result if result.get("resultType") == "task" else result.get("task")
        if isinstance(task, dict) and isinstance(task_id := task.get("taskId"), str):
            self._terms.setdefault(task_id, permit.agreed)
            if len(self._terms) > _MOST_TASKS:
                del self._terms[next(iter(self._terms))]

    def is_own(self, task_id: object, permit: Permit) -> bool:
        terms = self._terms.get(task_id) if isinstance(task_id, str) else None
        return terms is not None and same_terms(terms, permit.agreed)

    def require(self, task_id: str, permit: Permit) -> None:
        if not self.is_own(task_id, permit):
            problem = f"no task {task_id[:100]!r} was started under this grant"
            raise Fault(INVALID_PARAMS, problem, code="unknown_task")
