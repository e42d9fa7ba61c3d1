"""The files that one call may touch: the scope, less what is protected."""

import os
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from capneg._gateway.reach import Access, Reach, absolute
from capneg._hook.protected import Unwritable, could_make_git_store, is_in_git_store, unreadable
from capneg._hook.settings import Settings
from capneg_schemas.decision import AgreedScope, PathSet
from capneg_schemas.errors import Denied


class Files:
    def __init__(self, scope: AgreedScope, settings: Settings, cwd: str | None) -> None:
        self._settings = settings
        self.cwd = cwd
        readable = replace(scope.read, except_=scope.read.except_ + unreadable(settings))
        self.scope = replace(scope, read=readable)
        self.reach = Reach(self.scope, local=True)

    def check(self, path: str, access: Access, *, tree: bool = False) -> None:
        # Claude Code trims a path, as JavaScript does, and would open another file than this.
        if path != path.strip().strip("\ufeff"):
            problem = f"the path {path[:200]!r} cannot be checked: it starts or ends with a space"
            raise Denied(problem, code="bad_path")
        self.reach.check(path, access, base=self.cwd, tree=tree)
        if access == "write":
            self.check_unprotected(absolute(path, self.cwd))

    def is_writable(self, path: str) -> bool:
        try:
            self.check(path, "write")
        except Denied:
            return False
        return True

    def check_unprotected(self, path: str) -> None:
        """Whatever is at the absolute path may be replaced, be it a folder."""
        readings = {path, os.path.normpath(path)}
        if any(map(is_in_git_store, readings)):
            raise _protected(path, "git's own files")
        if any(map(could_make_git_store, readings)):
            problem = (
                f"no grant covers write {path[:200]!r} because of its name: a file named HEAD, in "
                "any letter case, could make git take its folder for a repository; use another name"
            )
            raise Denied(problem, code="protected")
        is_folder = Path(path).is_dir()
        for what, reach in self._unprotected.items():
            try:
                reach.check(path, "write", tree=is_folder, follows_links=False)
            except Denied:
                raise _protected(path, what) from None
        # A link or a file put in a folder's place would redirect what is to be found beneath it.
        folders = tuple(
            f"{read(each)}/".casefold() for each in readings for read in (str, os.path.realpath)
        )
        if any(place.casefold().startswith(folders) for place in self._unwritable.places):
            raise _protected(path, "the folders that lead to protected files")

    @cached_property
    def _unwritable(self) -> Unwritable:
        return Unwritable(self._settings, self.cwd)

    @cached_property
    def _unprotected(self) -> dict[str, Reach]:
        return {
            what: Reach(AgreedScope(PathSet(), PathSet((("/**",),), patterns)), local=True)
            for what, patterns in self._unwritable.patterns.items()
        }


def _protected(path: str, what: str) -> Denied:
    return Denied(f"no grant covers write {path[:200]!r}: it is among {what}", code="protected")
