"""`bash:git`: listed git commands that show and change only what the scope covers."""

from capneg._hook.git.script import check_git

__all__ = ["check_git"]
