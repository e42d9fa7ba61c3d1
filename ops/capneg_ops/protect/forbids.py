"""What a draft forbids: the usual secrets, and those that a configuration holds or names."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Final

from capneg._paths import GitFailed, Protected, run_git
from capneg._readers import OWN_FOLDER, all_but, parse_json_file, spellings
from capneg_ops.protect.configuration import Configuration, Server
from capneg_ops.protect.secrets import entry_has_secret, has_secret
from capneg_schemas.errors import Denied, Error
from capneg_schemas.scopes import escape, is_forbidden

_TEMPLATES: Final = ("example", "sample", "template")
# Every `.env.*` but those, in fewer alternatives than `all_but` takes.
_ENV_FILES: Final = ".env.{[!eEsStT]*,e[!xX]*,ex[!aA]*,s[!aA]*,sa[!mM]*,t[!eE]*,te[!mM]*,temp,*.*}"
_ALWAYS: Final = (
    ".env",
    "{secrets,.secrets}",
    "*.{p12,pfx,creds,tfstate,tfstate.backup}",
    "id_{rsa,dsa,ecdsa,ed25519}",
    "{.ssh,.aws,.gnupg,.kube,.netrc,.pgpass,.pypirc,.git-credentials}",
    "claude_desktop_config.json",
)
_ENDINGS: Final = ("pem", "key", "env")
_NAMES: Final = (
    *(".envrc", ".npmrc", ".dev.vars"),
    *(f"secrets.{ending}" for ending in ("yaml", "yml", "json", "toml")),
)
"""These, those endings and `.env.*` are also found on files that are meant to be public."""
_IN_HOME: Final = (
    f"~/{{{OWN_FOLDER},.npmrc,.claude.json*,.claude/.credentials.json,.claude/backups}}",
    "~/{.azure,.docker,.config/gcloud,.config/gh}",
    "~/{.cursor/mcp.json,.codex/auth.json,.codex/config.toml,.codeium,.gemini}",
    "~/{.config,Library/Application Support}/Code*/User",
)
_PROJECT_CONFIGURATIONS: Final = (
    *(".mcp.json", ".cursor/mcp.json", ".vscode/mcp.json", ".vscode/settings.json"),
)
_MOST_ALTERNATIVES: Final = 200
_LARGEST_PUBLIC_FILE: Final = 1 << 20


class Forbids:
    """`rewritten` has the entries that the configuration is about to get."""

    def __init__(self, configuration: Configuration, rewritten: dict[Server, str]) -> None:
        self._configuration = configuration
        self._rewritten = rewritten
        self._project = configuration.project

    def for_scope(self, roots: list[Path], *, is_container: bool = False) -> list[str]:
        """`roots` are the folders of the scope, and the project."""
        public = {} if is_container else self.public_files
        names = [*_ALWAYS, *_doubtful_names({Path(name).name.lower() for name in public})]
        above = [str(root if root == self._project else root.parent) for root in roots]
        # A relative forbid holds beneath the scope's folders, and not for what they lie in.
        patterns = [
            f"**/{name}" if any(is_forbidden((f"/**/{name}",), p) for p in above) else f"/**/{name}"
            for name in names
        ]
        if public and self._project:
            patterns += self._namesakes(roots, self._project)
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

    @cached_property
    def public_files(self) -> list[str]:
        """Those with a secret's name that git tracks, and that show no secret."""
        project = self._project
        found = [
            name
            for name in self._listed("--cached")
            if project and _is_doubtful(name) and _is_public(project / name)
        ]
        size = len(all_but({Path(name).name for name in found}))
        return found if size <= _MOST_ALTERNATIVES else []

    @cached_property
    def _configurations(self) -> list[Configuration]:
        found = [self._configuration]
        for path in (self._project / n for n in _PROJECT_CONFIGURATIONS if self._project):
            if path != self._configuration.path:
                with contextlib.suppress(Error, OSError):
                    found.append(Configuration(path))
        return found

    def _namesakes(self, roots: list[Path], project: Path) -> Iterator[str]:
        """A pattern spares a name at any depth, so other files of that name are listed."""
        names = sorted({Path(name).name.lower() for name in self.public_files})
        wanted = (f":(glob,icase)**/{name}" for name in names)
        for name in self._listed("--cached", "--others", "--", *wanted):
            if name not in self.public_files and Path(name).name.lower() in names:
                yield f"./{escape(name)}"
        for root in roots:
            if not (root.is_relative_to(project) or project.is_relative_to(root)):
                yield from (f"{top}/**/{_either(names)}" for top in portable(root, project))

    def _listed(self, *arguments: str) -> list[str]:
        if self._project is None:
            return []
        try:
            listing = run_git(str(self._project), ["ls-files", "-z", *arguments], "", os.environ)
        except GitFailed:
            return []
        return listing.text.split("\0")[:-1]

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


def _doubtful_names(public: set[str]) -> Iterator[str]:
    """Patterns for the names that are usually those of secrets, less the public ones."""
    stages = [name.removeprefix(".env.") for name in public if name.startswith(".env.")]
    yield f".env.{_either(all_but([*_TEMPLATES, *stages]))}" if stages else _ENV_FILES
    stems = {
        ending: [n.removesuffix(f".{ending}") for n in public if n.endswith(f".{ending}")]
        for ending in _ENDINGS
    }
    if whole := [ending for ending, found in stems.items() if not found]:
        yield f"*.{_either(whole)}"
    yield from (f"{_either(all_but(found))}.{ending}" for ending, found in stems.items() if found)
    if names := [name for name in _NAMES if name not in public]:
        yield _either(names)


def _is_doubtful(path: str) -> bool:
    name = Path(path).name
    return (
        bool(re.search(r"(?i)\.(env|pem|key|npmrc)|\.dev\.vars|^secrets\.", name))
        and bool(re.fullmatch(r"[\w.-]+", name, re.ASCII))
        and is_forbidden(tuple(f"/{each}" for each in _doubtful_names(set())), f"/{name}")
        and not is_forbidden(tuple(f"/**/{each}" for each in _ALWAYS), f"/{path}")
    )


def _is_public(path: Path) -> bool:
    try:
        if path.is_symlink() or path.stat().st_size > _LARGEST_PUBLIC_FILE:
            return False
        text = path.read_text(encoding="utf-8")
    except (OSError, ValueError):
        return False
    has_noise = re.search(r"(?=[A-Za-z+]*\d)[A-Za-z\d+]{20}", text)
    if path.suffix.lower() in (".pem", ".key"):
        is_labelled = "-----BEGIN" in text or (path.suffix == ".pem" and not has_noise)
        return is_labelled and not re.search("PRIVATE|SECRET|Static key", text)
    if path.stem.lower() == "secrets":
        # Only as a template, or encrypted.
        return bool(re.search(r"ENC\[|SealedSecret|ExternalSecret|\{\{|\$ANSIBLE_VAULT", text))
    is_live = re.search("(?i)prod|local|secret", path.name)
    return not (is_live or has_noise or any(map(has_secret, text.splitlines())))


def _either(patterns: Iterable[str]) -> str:
    first, *rest = patterns
    return f"{{{','.join([first, *rest])}}}" if rest else first
