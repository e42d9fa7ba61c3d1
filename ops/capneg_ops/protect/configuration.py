"""A client's configuration file: whose it is, which servers it has, and how they are started."""

import hashlib
import os
import re
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Final, Literal, NamedTuple

from capneg._messages import printable
from capneg._readers import (
    OWN_FOLDER,
    decode,
    expand_variables,
    parse_json_file,
    project_of,
    syntax_of,
)
from capneg_ops.protect.json_edits import Layout
from capneg_ops.protect.secrets import read_variables
from capneg_schemas.documents import derive_agent_name
from capneg_schemas.errors import InvalidInput

Client = Literal["claude-code", "claude-desktop", "cursor", "vscode", "other"]

WORKSPACE: Final = "${workspaceFolder}"

NAMES_PROJECT: Final = re.compile(r"\$\{(workspace\w+|(env:)?(CLAUDE_PROJECT_DIR|PWD))\b")

_VS_CODE_TABLES: Final = (("servers",), ("mcp", "servers"), ("mcp.servers",))
_TABLES: Final = (
    ("mcpServers",),
    *_VS_CODE_TABLES,
    *(("settings", *keys) for keys in _VS_CODE_TABLES[1:]),
)
_CODECS: Final = ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")


class Launch(NamedTuple):
    """A server's entry with its variables filled in, as its client would start it here."""

    words: list[str]
    url: str
    headers: dict[str, str]
    env: dict[str, str]
    cwd: Path


@dataclass(frozen=True)
class Server:
    keys: tuple[str, ...]
    """They lead from the top of the file to its entry."""
    text: str
    """The entry as it is written."""
    project: Path | None
    """None for a server that the user has in every project."""

    @property
    def name(self) -> str:
        return self.keys[-1]

    @property
    def label(self) -> str:
        return printable(f"{self.name} (in {self.keys[1]})" if self.is_local else self.name)

    @property
    def is_local(self) -> bool:
        """Whether it is one that Claude Code keeps for one user in one project."""
        return self.keys[0] == "projects"

    @property
    def entry(self) -> Any:
        return parse_json_file(self.text, self.label)


class Configuration:
    def __init__(self, path: Path) -> None:
        self.path = path = Path(os.path.abspath(path))  # noqa: PTH100 - it must drop each ".."
        data = path.read_bytes()
        self._text = text = decode(data, str(path))
        if syntax_of(text, str(path)) != "json":
            raise InvalidInput("is not JSON, as a client's configuration is", source=str(path))
        self._data = parse_json_file(text, str(path))
        self._codec = next(each for each in _CODECS if data.endswith(text.encode(each)))
        self._byte_order_mark = data.removesuffix(text.encode(self._codec))
        self._layout = Layout(text)
        self._tables = list(self._find_tables())
        if not self._tables:
            problem = "has no MCP servers: expected the key 'mcpServers' or 'servers'"
            raise InvalidInput(problem, source=str(path))
        self.client, self.project = self._identify()
        self.servers = [server for keys in self._tables for server in self._servers_in(keys)]

    @property
    def is_shared(self) -> bool:
        """Whether it lies in a project, and may be committed."""
        return self.project is not None

    @property
    def expands_workspace(self) -> bool:
        return self.client in ("cursor", "vscode")

    @property
    def tells_project(self) -> bool:
        """Whether a gateway learns from the client which project is open."""
        return self.client not in ("claude-desktop", "other")

    @property
    def known_projects(self) -> list[Path]:
        """Those that Claude Code has been used in."""
        return list(map(Path, _at(self._data, ("projects",), dict) or ()))

    @property
    def own_folder(self) -> Path:
        """Where its drafts go if it is in no project."""
        return Path.home() / OWN_FOLDER / f"{self.client}-{fingerprint(str(self.path.resolve()))}"

    def drafts_of(self, server: Server) -> Path:
        """The path of its request and its map, without their endings."""
        stem = derive_agent_name(server.name)
        is_twice = [each.name for each in self.servers if not each.is_local].count(server.name) > 1
        if stem != server.name or (is_twice and not server.is_local):
            stem += f"-{fingerprint(*server.keys)}"
        if self.project:
            is_usual = self.path.name in (".mcp.json", "mcp.json")
            folder = self.client if is_usual else derive_agent_name(self.path.stem)
            return self.project / OWN_FOLDER / folder / stem
        own = self.own_folder
        if server.is_local:
            project = derive_agent_name(Path(server.keys[1]).name)
            own /= f"{project}-{fingerprint(server.keys[1])}"
        return own / stem

    def with_entries(self, entries: dict[Server, str]) -> bytes:
        """The file's bytes, with a new text for each of those servers."""
        if changed := [server.label for server in entries if server not in self.servers]:
            problem = f"the entry of {changed[0]} changed meanwhile; run this again"
            raise InvalidInput(problem, source=str(self.path))
        text = self._text
        spans = {self._layout.members(*each.keys[:-1])[each.name]: each for each in entries}
        for span in sorted(spans, reverse=True):
            text = text[: span.start] + entries[spans[span]] + text[span.end :]
        return self._byte_order_mark + text.encode(self._codec)

    def launch(self, server: Server, entry: Any, ask: Callable[[str], str | None]) -> Launch:
        """`ask` gives the value of one of VS Code's inputs. With no project, this folder is one."""
        folder, filled = server.project or Path.cwd(), self._filler(server, ask)
        env: dict[str, str] = {}
        if name := entry.get("envFile"):
            env |= read_variables(folder / filled(name, is_path=True))
        env |= {k: filled(v) for k, v in (entry.get("env") or {}).items() if v is not None}
        return Launch(
            [filled(word, is_path=True) for word in words_of(entry)],
            filled(entry.get("url") or ""),
            {k: filled(v) for k, v in (entry.get("headers") or {}).items() if v is not None},
            env,
            folder / filled(entry.get("cwd") or ".", is_path=True),
        )

    def env_files(self, server: Server) -> Iterator[tuple[Path, bool]]:
        """Those that its variables come from, each with whether it is named from the project."""
        if not isinstance(entry := server.entry, dict):
            return
        folder, filled = server.project or Path.cwd(), self._filler(server, lambda _: None)
        cwd = folder / filled(entry.get("cwd") or ".", is_path=True)
        given = entry["args"] if isinstance(entry.get("args"), list) else []
        words = [part for word in map(str, given) for part in split_flag(word)]
        named = [(cwd, b) for a, b in pairwise(words) if re.match(r"(?i)--(dotenv|env-?file)", a)]
        for start, name in ((folder, entry.get("envFile")), *named):
            if name and isinstance(name, str) and not name.startswith(f"~/{OWN_FOLDER}/"):
                written = os.path.expanduser(filled(name))  # noqa: PTH111 - a Path raises for ~nobody
                path = Path(os.path.normpath(start / written))
                is_relative = not written.startswith("/") or NAMES_PROJECT.search(name)
                yield path, bool(is_relative) and folder in path.parents

    def _filler(self, server: Server, ask: Callable[[str], str | None]) -> Callable[..., str]:
        folder, home = server.project or Path.cwd(), Path.home()
        known = {"userHome": str(home), "pathSeparator": "/", "/": "/"}
        known |= {"workspaceFolderBasename": folder.name}
        known |= dict.fromkeys(
            ("workspaceFolder", "workspaceRoot", "CLAUDE_PROJECT_DIR"), str(folder)
        )

        def value_of(name: str) -> str | None:
            kind, _, rest = name.partition(":")
            if kind == "input":
                return ask(rest) or self._default_of(rest)
            return (
                os.environ.get(rest, "") if kind == "env" else known.get(kind, os.environ.get(name))
            )

        def filled(value: object, *, is_path: bool = False) -> str:
            if self.client == "claude-desktop":
                return str(value)
            text = expand_variables(str(value), value_of)
            is_home = is_path and self.expands_workspace and text.startswith("~/")
            return f"{home}{text[1:]}" if is_home else text

        return filled

    def _default_of(self, name: str) -> str | None:
        for keys in self._tables:
            for each in _at(self._data, (*keys[:-1], "inputs"), list) or ():
                if isinstance(each, dict) and each.get("id") == name and "default" in each:
                    return str(each["default"])
        return None

    def _find_tables(self) -> Iterator[tuple[str, ...]]:
        projects = _at(self._data, ("projects",), dict) or {}
        for keys in (*_TABLES, *(("projects", each, "mcpServers") for each in projects)):
            if _at(self._data, keys, dict) is not None:
                yield keys

    def _identify(self) -> tuple[Client, Path | None]:
        """Its client, and the project that it belongs to."""
        name, folder = self.path.name, self.path.parent
        client: Client
        if name == "claude_desktop_config.json":
            return "claude-desktop", None
        if name == ".claude.json" or self._tables[-1][0] == "projects":
            return "claude-code", None
        if folder.name in (".cursor", ".vscode"):
            client, folder = "cursor" if folder.name == ".cursor" else "vscode", folder.parent
        elif name == ".mcp.json" or name.endswith(".code-workspace"):
            client = "claude-code" if self._tables[0] == ("mcpServers",) else "vscode"
        elif name in ("mcp.json", "settings.json") and "User" in folder.parts[-3:]:
            return "vscode", None
        elif (folder / ".git").exists() and project_of(self.path) == folder:
            client = "claude-code" if self._tables[0] == ("mcpServers",) else "vscode"
        else:
            # Nothing tells where its client starts a server, so no path may depend on that.
            return "other", None
        return client, None if folder.resolve() == Path.home().resolve() else folder

    def _servers_in(self, keys: tuple[str, ...]) -> Iterator[Server]:
        project = Path(keys[1]) if keys[0] == "projects" else self.project
        if self.client == "other":
            project = project_of(self.path)
        for name, member in self._layout.members(*keys).items():
            yield Server((*keys, name), self._text[member.start : member.end], project)


def words_of(entry: dict[str, Any]) -> list[str]:
    """Cursor also takes a whole command line as the `command`."""
    command = entry.get("command")
    if not command:
        return []
    is_line = not entry.get("args") and " " in command and "/" not in command.split()[0]
    return [*(shlex.split(command) if is_line else [command]), *map(str, entry.get("args") or ())]


def split_flag(word: str) -> list[str]:
    return word.split("=", 1) if word.startswith("-") else [word]


def fingerprint(*parts: str) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:8]


def _at(data: Any, keys: tuple[str, ...], kind: type) -> Any:
    for key in keys:
        data = data.get(key) if isinstance(data, dict) else None
    return data if isinstance(data, kind) else None
