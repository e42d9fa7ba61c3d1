"""The files that one call may touch: the scope, less what is protected."""

import os
import re
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from urllib.parse import unquote

from capneg._paths.checker import PathChecker
from capneg._paths.instructions import Changes, Content, Instructions
from capneg._paths.protected import Protected, check_head
from capneg_schemas.decision import AgreedScope
from capneg_schemas.documents import Access
from capneg_schemas.errors import Denied
from capneg_schemas.scopes import is_forbidden, normalise


class Files:
    """`local` says that the tool sees this disk. `scope` has then been through `with_link_targets`.

    `project` is the folder in which Claude Code works, where that is known.
    """

    def __init__(
        self,
        scope: AgreedScope,
        protected: Protected,
        *,
        local: bool = True,
        project: str | None = None,
    ) -> None:
        self.scope = scope = protected.without_secrets(scope) if local else scope
        self.local = local
        self.checker = PathChecker(scope, local=local)
        self._protected = protected
        self._project = project

    @cached_property
    def _instructions(self) -> Instructions:
        return Instructions(self.scope, self._project)

    def check_uri(self, uri: str) -> None:
        """That of a file to be read. A server may or may not decode it, or end it at `?` or `#`."""
        whole = file_path(uri) or ""
        for path in {whole, *(re.split(marks, whole)[0] for marks in ("[?#]", "[?]", "#"))}:
            self.checker.check(unquote(path), "read")
            if path != unquote(path) and self._may_name_a_file(path):
                self.checker.check(path, "read")

    def _may_name_a_file(self, encoded: str) -> bool:
        """Whether it counts undecoded too. If it always did, no URI in `/my project` would pass."""
        if self.local:
            return any(map(os.path.lexists, (encoded, os.path.normpath(encoded))))
        is_odd = re.search(
            r"/\.\.|%(2[d-f]|3\d|[46][1-9a-f]|[57][0-9a]|5f)", encoded, re.IGNORECASE
        )
        return bool(is_odd) or is_forbidden(self.scope.read.except_, normalise(encoded) or "")

    def check_unprotected(self, *paths: str, extent: str = "tree") -> None:
        self._protected.check_writes(paths, local=self.local, extent=extent)

    def check_content(
        self, path: str, content: Callable[[], Content], *, tree: bool = False
    ) -> None:
        """For a tool that writes there, through any link."""
        if not self.local:
            self._instructions.check_text(os.path.normpath(path), content())
            return
        for place in {os.path.realpath(each) for each in (path, os.path.normpath(path))}:
            check_head(place, content)
            self._instructions.check_write(place, content, tree=tree)

    def check_replaced(self, changes: Changes) -> None:
        """For a move or a checkout, which replaces what is at each path, be it a link."""
        if changes:
            self.check_unprotected(*sorted(changes))
            for path, content in changes.items():
                check_head(path, content)
            self._instructions.check(changes, trees=True)

    def check_checkout(self, repository: str, revisions: Iterable[str]) -> None:
        """For each revision that git may put into the work tree."""
        history = self.checker.history_of(repository)
        for commit in (commit for each in revisions for commit in history.commits_named(each)):
            changed = history.changed_by(commit)
            self.check_replaced(
                {f"{history.top}/{n}": partial(history.content, commit, n) for n in changed}
            )

    def check_autostash(self, repository: str) -> None:
        """The commit that ends a merge puts back what `--autostash` set aside."""
        history = self.checker.history_of(repository)
        paths = [f"{history.top}/{name}" for name in history.autostashed()]
        if any(path not in self.scope.write for path in paths):
            problem = (
                f"the grant does not cover write {repository[:200]!r} while a merge is open: "
                "ending it would apply its autostash, which holds something that is not granted"
            )
            raise Denied(problem, code="not_granted")
        self.check_replaced(dict.fromkeys(paths, lambda: None))


def allows_path(files: Files, access: Access, path: str) -> bool:
    """The path alone. What a tool reaches through it is for the map to say."""
    try:
        files.checker.check(path, access)
        if access == "write":
            files.check_unprotected(path, extent="path")
    except OSError as error:
        raise Denied(f"a path cannot be checked: {error.strerror}", code="bad_path") from None
    return True


def file_path(uri: str) -> str | None:
    """The path that the URI names, still percent-encoded. None if it has another scheme."""
    # URL parsers drop blanks and control characters before they read the scheme.
    bare = re.sub(r"[\0- ]", "", uri)
    if re.match(r"(?!file:)[a-z][a-z0-9+.-]*:", bare, re.IGNORECASE | re.ASCII):
        return None
    found = re.fullmatch(r"file://(?:localhost)?(/(?!/)[^\0-\x1f\\]*)(?<! )", uri, re.IGNORECASE)
    if found is None:
        problem = f"the resource {uri[:200]!r} cannot be checked: it is no plain file:/// URI"
        raise Denied(problem, code="bad_path")
    return found[1]
