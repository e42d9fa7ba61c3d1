"""Paths as Claude Code's own tools take them."""

from collections.abc import Callable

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

    def check(self, path: str, access: Access, *, tree: bool = False) -> None:
        # Claude Code trims a path, as JavaScript does, and would open another file than this.
        if path != path.strip().strip("\ufeff"):
            problem = f"the path {path[:200]!r} cannot be checked: it starts or ends with a space"
            raise Denied(problem, code="bad_path")
        self.checker.check(path, access, base=self.cwd, tree=tree)
        if access == "write":
            self.check_unprotected(absolute(path, self.cwd))

    def check_write(self, path: str, content: Callable[[], Content]) -> None:
        self.check(path, "write")
        self.check_content(absolute(path, self.cwd), content)

    def is_writable(self, path: str) -> bool:
        try:
            self.check(path, "write")
        except Denied:
            return False
        return True
