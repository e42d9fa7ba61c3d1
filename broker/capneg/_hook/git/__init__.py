"""`bash:git`: one listed git command, on paths that the scope covers."""

from capneg._hook.git.rules import check_git

__all__ = ["check_git"]
