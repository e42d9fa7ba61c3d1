"""Paths as Claude Code's own tools take them."""

from collections.abc import Callable
from pathlib import Path

from capneg._hook.call import Session
from capneg._hook.session_files import is_plan, with_file, with_session_files
from capneg._paths import Content, Files, Protected, absolute, with_link_targets
from capneg_schemas.decision import AgreedScope
from capneg_schemas.documents import Access
from capneg_schemas.errors import Denied


class ProjectFiles(Files):
    """A relative path starts from `cwd`."""

    def __init__(
        self, agreed: AgreedScope, protected: Protected, cwd: str | None, project: str | None
    ) -> None:
        super().__init__(with_link_targets(agreed), protected, project=project or cwd)
        self.cwd = cwd
        self.project = project or cwd
        self.is_restricted = agreed.is_restricted
        self._agreed = agreed
        self._plan: str | None = None

    def for_tool(self, path: str, session: Session) -> "ProjectFiles":
        """With the session's own files, for a tool whose path may be one of them."""
        place = self.place(path)
        if is_plan(place, session, self._project):
            files = self._under(with_file(self._agreed, place))
            files._plan = place
            return files
        if session.id and session.id in Path(place).parts:
            return self._under(with_session_files(self._agreed, session))
        return self

    def place(self, path: str) -> str:
        """The absolute path. Only `~` and `~/` stand for the home folder."""
        # Claude Code trims a path, as JavaScript does, and would open another file than this.
        if path != path.strip().strip("\ufeff"):
            problem = f"the path {path[:200]!r} cannot be checked: it starts or ends with a space"
            raise Denied(problem, code="bad_path")
        if path.startswith("~"):
            is_home = path.partition("/")[0] == "~"
            path = f"{Path.home()}{path[1:]}" if is_home else f"./{path}"
        return absolute(path, self.cwd)

    def check(self, path: str, access: Access, *, tree: bool = False) -> None:
        place = self.place(path)
        self.checker.check(place, access, tree=tree)
        if access == "write" and place != self._plan:
            self.check_unprotected(place)

    def check_write(self, path: str, content: Callable[[], Content]) -> None:
        self.check(path, "write")
        self.check_content(self.place(path), content)

    def check_unknown_write(self, path: str) -> None:
        """For a program that may put anything there, or beneath it."""
        self.check(path, "write", tree=True)
        self.check_content(self.place(path), lambda: None, tree=Path(self.place(path)).is_dir())

    def _under(self, scope: AgreedScope) -> "ProjectFiles":
        return ProjectFiles(scope, self._protected, self.cwd, self._project)
