"""What a draft forbids: the usual secrets, and those that a configuration holds or names."""

import contextlib
import os
from functools import cached_property
from pathlib import Path
from typing import Final

from capneg._paths import GitFailed, Protected, run_git
from capneg._readers import OWN_FOLDER, all_but, parse_json_file, spellings
from capneg_ops.protect.configuration import Configuration, Server
from capneg_ops.protect.secrets import entry_has_secret
from capneg_schemas.errors import Denied, Error
from capneg_schemas.scopes import escape, is_forbidden

# Every `.env.*` but `.example`, `.sample` and `.template`.
_ENV_FILES: Final = ".env.{[!eEsStT]*,e[!xX]*,ex[!aA]*,s[!aA]*,sa[!mM]*,t[!eE]*,te[!mM]*,temp,*.*}"
_NAMES: Final = (
    ".env",
    _ENV_FILES,
    "{.envrc,.npmrc,.dev.vars}",
    "secrets.{yaml,yml,json,toml}",
    "*.{pem,key,env}",
    "{secrets,.secrets}",
    "*.{p12,pfx,creds,tfstate,tfstate.backup}",
    "id_{rsa,dsa,ecdsa,ed25519}",
    "{.ssh,.aws,.gnupg,.kube,.netrc,.pgpass,.pypirc,.git-credentials}",
    "claude_desktop_config.json",
)
"""Even if git tracks one: a pattern cannot spare a file without sparing its namesakes."""
_IN_HOME: Final = (
    f"~/{{{OWN_FOLDER},.npmrc,.claude.json*,.claude/.credentials.json,.claude/backups}}",
    "~/{.azure,.docker,.config/gcloud,.config/gh}",
    "~/{.cursor/mcp.json,.codex/auth.json,.codex/config.toml,.codeium,.gemini}",
    "~/{.config,Library/Application Support}/Code*/User",
)
_PROJECT_CONFIGURATIONS: Final = (
    *(".mcp.json", ".cursor/mcp.json", ".vscode/mcp.json", ".vscode/settings.json"),
)


class Forbids:
    """`rewritten` has the entries that the configuration is about to get."""

    def __init__(self, configuration: Configuration, rewritten: dict[Server, str]) -> None:
        self._configuration = configuration
        self._rewritten = rewritten
        self._project = configuration.project

    def for_scope(self, roots: list[Path], *, is_container: bool = False) -> list[str]:
        """`roots` are the folders of the scope, and the project."""
        above = [str(root if root == self._project else root.parent) for root in roots]
        # A relative forbid holds beneath the scope's folders, and not for what they lie in.
        patterns = [
            f"**/{name}" if any(is_forbidden((f"/**/{name}",), p) for p in above) else f"/**/{name}"
            for name in _NAMES
        ]
        patterns += [*_IN_HOME, *self._unprotected_configuration()]
        if is_container:
            return patterns + [f"/**/{each[2:]}" for each in self.named if each.startswith("./")]
        return list(dict.fromkeys([*patterns, *self.named]))

    @cached_property
    def named(self) -> list[str]:
        """The files of variables, which also run code, and the configurations with a secret."""
        patterns = [each for path in self.with_secrets for each in portable(path, self._project)]
        for configuration in self._configurations:
            for server in configuration.servers:
                for path, is_in_project in configuration.env_files(server):
                    if is_in_project and server.project is None:
                        patterns.append(f"/**/{escape(str(path.relative_to(Path.cwd())))}")
                    else:
                        patterns += portable(path, self._project)
        return list(dict.fromkeys(patterns))

    @cached_property
    def with_secrets(self) -> list[Path]:
        """The configurations in which a secret stays written out."""

        def keeps_one(configuration: Configuration, server: Server) -> bool:
            is_this = configuration is self._configuration
            text = self._rewritten.get(server, server.text) if is_this else server.text
            return entry_has_secret(parse_json_file(text, server.label))

        return [c.path for c in self._configurations if any(keeps_one(c, s) for s in c.servers)]

    def tracked(self) -> list[str]:
        """The files that git tracks and that are forbidden for their names."""
        if self._project is None:
            return []
        try:
            listing = run_git(str(self._project), ["ls-files", "-z"], "", os.environ)
        except GitFailed:
            return []
        patterns = tuple(f"/**/{name}" for name in _NAMES)
        return [n for n in listing.text.split("\0")[:-1] if is_forbidden(patterns, f"/{n}")]

    @cached_property
    def _configurations(self) -> list[Configuration]:
        found = [self._configuration]
        for path in (self._project / n for n in _PROJECT_CONFIGURATIONS if self._project):
            if path != self._configuration.path:
                with contextlib.suppress(Error, OSError):
                    found.append(Configuration(path))
        return found

    def _unprotected_configuration(self) -> list[str]:
        """Its place, if that is not one where every gateway expects a client's configuration."""
        path = self._configuration.path.resolve()
        try:
            Protected([], [], None).check_writes([str(path)], local=True, extent="path")
        except Denied:
            return []
        return portable(path, self._project)


def hidden_in_home(roots: list[Path]) -> list[str]:
    """If the scope takes in the home folder: where programs keep their settings and credentials."""
    home = Path.home().resolve()
    places = [root.resolve() for root in roots]
    if not any(map(home.is_relative_to, places)):
        return []
    inside = (place.relative_to(home).parts for place in places if home in place.parents)
    used = {parts[0] for parts in inside}
    hidden = [name[1:] for name in used if name.startswith(".")]
    patterns = [f"~/.{each}" for each in all_but(hidden)] if hidden else ["~/.*"]
    return patterns + [f"~/{name}" for name in ("Library", "snap") if name not in used]


def portable(path: Path, project: Path | None) -> list[str]:
    """Patterns for the path, from the project or the home folder where it lies in one."""
    starts = [(each, ".") for each in (spellings(project) if project else ())]
    starts += [(each, "~") for each in spellings(Path.home())]
    patterns = []
    for place in (path, path.resolve()):
        relative = (
            f"{sign}/{escape(str(place.relative_to(start)))}".removesuffix("/.")
            for start, sign in starts
            if place.is_relative_to(start)
        )
        patterns.append(next(relative, escape(str(place))))
    return list(dict.fromkeys(patterns))
