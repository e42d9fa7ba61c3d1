"""What protecting or restoring a configuration changes, worked out before anything is written."""

import contextlib
import hashlib
import os
import shutil
import stat
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Final, Literal

import msgspec

from capneg._files import write_private
from capneg._hook import DEFAULT_REQUEST, unwrapped_twin
from capneg._messages import printable
from capneg._readers import OWN_FOLDER, parse_json_file, wrapper_of
from capneg_ops.protect import drafts, entries, upkeep
from capneg_ops.protect.configuration import Configuration, Server, fingerprint
from capneg_ops.protect.drafts import Draft
from capneg_ops.protect.forbids import Forbids
from capneg_ops.protect.secrets import read_variables, secrets_among, shown_text
from capneg_schemas.encoding import Stored, decode_stored
from capneg_schemas.errors import Error

_LAUNCHER: Final = """\
#!/bin/sh
# Starts capneg for a client whose PATH may lack it. `capneg mcp protect` notes where it is.
for program in "$(cat ~/.capneg/program 2>/dev/null)" "$(command -v capneg)" \\
    ~/.local/bin/capneg /opt/homebrew/bin/capneg /usr/local/bin/capneg; do
    [ -x "$program" ] && exec "$program" "$@"
done
echo "capneg is not found: install it, then run 'capneg mcp protect' on this configuration" >&2
exit 127
"""
_PRIVATE: Final = 0o600

State = Literal["protected", "restored", "unchanged", "NOT protected", "NOT restored", "skipped"]


class _Original(msgspec.Struct, frozen=True):
    """An entry's text before and after, and the digests of the files that were drafted for it."""

    before: str
    after: str
    drafts: dict[str, str]


class _Journal(Stored, frozen=True, kw_only=True):
    """Kept in the home folder, as an entry may hold secrets."""

    servers: dict[str, _Original] = {}


@dataclass
class Step:
    """What happens to one server."""

    server: Server
    state: State
    notes: list[str] = field(default_factory=list)
    text: str | None = None
    """Its new entry, if it gets one."""
    original: Server | None = None
    """The server as it is without capneg, if it must be started to draft its files."""
    drafts: dict[Path, str] = field(default_factory=dict)
    made: Draft | None = None
    """What it was found to need, if it gets a request."""
    private_files: dict[Path, bytes] = field(default_factory=dict)
    obsolete: list[Path] = field(default_factory=list)


class Plan:
    def __init__(self, path: Path, *, undo: bool) -> None:
        self.configuration = Configuration(path)
        self._own = Path.home() / OWN_FOLDER
        self._journal_path = self._own / "undo" / f"{fingerprint(str(path.resolve()))}.json"
        self._journal: dict[str, _Original] = {}
        if self._journal_path.exists():
            stored = self._journal_path.read_bytes()
            self._journal = dict(decode_stored(stored, _Journal, str(self._journal_path)).servers)
        self._follow_renames()
        self._undo = undo
        self._needs_launcher = False
        self.steps = [self._step(server) for server in self.configuration.servers]
        self.shared_files: dict[Path, str] = {}
        """Those that belong to no one server, and do not exist yet."""
        self.amended: dict[Path, str] = {}
        """The new text of requests that exist."""
        self.notes: list[str] = []
        self.is_complete = True

    def draft(self, step: Step, timeout: float, ask: Callable[[str], str | None]) -> None:
        """Start the step's server. If that fails, its entry stays as it is."""
        server, configuration, secrets = step.original or step.server, self.configuration, set()
        try:
            launch = configuration.launch(server, server.entry, ask)
            values = *launch.env.values(), *launch.headers.values()
            secrets = secrets_among(launch.words, values)
            found, is_local = drafts.survey(launch, timeout)
            made = drafts.draft(configuration, server, launch, found, is_local=is_local)
        except (Error, OSError, ValueError) as error:
            step.state, step.text, step.private_files = "NOT protected", None, {}
            step.notes = [shown_text(_why(error, server), secrets)]
            return
        texts = zip(self._draft_paths(server), (made.request, made.path_map), strict=True)
        step.drafts = {path: text for path, text in texts if not os.path.lexists(path)}
        if self._draft_paths(server)[0] in step.drafts:
            step.made, step.notes = made, [*made.notes, *step.notes]
            if server is step.server and not any(each.startswith(".") for each in made.scope):
                step.text = self._wrapped(server, follows_project=False).text
        else:
            step.notes.append("its request exists, and is kept")

    def settle(self) -> None:
        """Work out what depends on all the servers. Call it again once they are drafted."""
        if self._undo:
            return
        configuration, project = self.configuration, self.configuration.project
        changed = {step.server: step.text for step in self.steps if step.text}
        forbids = Forbids(configuration, changed)
        made = {step.server: step.made for step in self.steps if step.made}
        for step in (each for each in self.steps if each.made):
            request = drafts.whole_request(made[step.server], step.server, forbids)
            step.drafts[self._draft_paths(step.server)[0]] = request
        others, files, notes = drafts.hook_scope(made.values()), {}, []
        hook = project / DEFAULT_REQUEST if project else None
        is_for_hook = configuration.client == "claude-code"
        if project and changed and self._needs_launcher:
            files[project / OWN_FOLDER / "capneg"] = _LAUNCHER
        if project and hook and changed and configuration.path.name == ".mcp.json":
            files[hook] = drafts.hook_request(project, others, forbids)
        self.shared_files = {k: text for k, text in files.items() if not os.path.lexists(k)}
        if hook in self.shared_files:
            scope = ", ".join(["./**", *others])
            notes.append(f"{hook}: with the plugin on, Claude Code may read and write {scope}")
        elif is_for_hook and others and not project:
            notes.append(f"Where the plugin is on, {DEFAULT_REQUEST} {upkeep.lacks(others)}")

        folder = project / OWN_FOLDER if project else configuration.own_folder
        requests = folder.rglob(f"*{entries.REQUEST_ENDING}")
        amendments = [upkeep.amend(path, forbids.named, []) for path in sorted(requests)]
        if hook and hook.exists():
            amendments.append(upkeep.amend(hook, forbids.named, others if is_for_hook else []))
        self.amended = {each.path: each.text for each in amendments if each.text}
        self.is_complete = all(each.is_safe for each in amendments)
        notes += [f"{each.path} {note}" for each in amendments for note in each.notes]
        if made and (tracked := ", ".join(forbids.tracked())[:300]):
            notes.append(
                f"Forbidden by name, though git tracks them: {tracked}. A search or a diff must "
                "leave them out; if one holds no secret, narrow its pattern under `forbid`"
            )
        notes += [
            f"{path} has a secret written out, so it is forbidden. Unless git ignores it, that "
            "also stops a search of its whole folder; a variable in the secret's place would not"
            for path in (forbids.with_secrets if made and project else ())
        ]
        self.notes = notes

    def check_twins(self) -> None:
        """Claude Code starts only one of the servers that have the same name."""
        configuration = self.configuration
        if self._undo or configuration.path.name not in (".mcp.json", ".claude.json"):
            return
        for step in (each for each in self.steps if each.state in ("protected", "unchanged")):
            own = step.server.project
            for project in [own] if own else configuration.known_projects:
                # A file that Claude Code cannot read starts no server either.
                with contextlib.suppress(Error, OSError, AttributeError):
                    if twin := unwrapped_twin(project, step.server.name, configuration.path):
                        step.state = "NOT protected" if own else step.state
                        step.notes.append(
                            f"in {project}, Claude Code starts the server of this name in {twin} "
                            "instead, which is not wrapped: protect that file too"
                        )

    def apply(self) -> None:
        """The configuration comes after all that it names, so a failure leaves it working."""
        changed = {step.server: step.text for step in self.steps if step.text}
        # A client may have written to it while the servers were started.
        content = Configuration(self.configuration.path).with_entries(changed)
        mode = 0o644 if self.configuration.is_shared else _PRIVATE
        for path, text in self.shared_files.items():
            _write(path, text.encode(), 0o755 if text is _LAUNCHER else mode)
        for path, text in self.amended.items():
            before, after = _digest(path.read_bytes()), _digest(text.encode())
            _rewrite(path, text.encode())
            for known in self._journal.values():
                if known.drafts.get(str(path)) == before:
                    known.drafts[str(path)] = after
        for step in self.steps:
            for path, text in step.drafts.items():
                _write(path, text.encode(), mode)
            for path, data in step.private_files.items():
                _write(path, data, _PRIVATE)
            if step.text and step.original is step.server:
                digests = {str(path): _digest(text.encode()) for path, text in step.drafts.items()}
                self._journal[_key(step.server)] = _Original(step.server.text, step.text, digests)
        self.note_program()
        if (changed or self.amended) and not self._undo:
            self._save_journal()
        if changed:
            _rewrite(self.configuration.path, content)
        if changed and self._undo:
            self._clean_up()

    def note_program(self) -> None:
        """For the project's launcher, which a teammate's run of `protect` also sets up."""
        project = self.configuration.project
        if project and not self._undo and (project / OWN_FOLDER / "capneg").exists():
            _write(self._own / "program", os.fsencode(f"{_program()}\n"), _PRIVATE)

    def _follow_renames(self) -> None:
        """A renamed entry keeps its record, which a new server of its old name would replace."""
        records = dict(self._journal)
        keys = {_key(server): server for server in self.configuration.servers}
        for old, known in records.items():
            wrapper = wrapper_of(parse_json_file(known.after, str(self._journal_path)))
            heirs = [key for key, server in keys.items() if wrapper_of(server.entry) == wrapper]
            if heirs and old not in heirs:
                if self._journal[old] is known:
                    del self._journal[old]
                self._journal[heirs[0]] = known

    def _step(self, server: Server) -> Step:
        try:
            return self._restoring(server) if self._undo else self._protecting(server)
        except (Error, ValueError) as error:
            state: State = "NOT restored" if self._undo else "NOT protected"
            return Step(server, state, [shown_text(str(error))])

    def _protecting(self, server: Server) -> Step:
        entry = server.entry
        if wrapper := entries.own_wrapper(entry):
            if (secrets := entries.secrets_file_of(wrapper)) and not secrets.exists():
                cause = f"it cannot start without its secrets in {secrets}"
                remedy = "write that file; or --undo, put them in the entry and run this again"
                return Step(server, "NOT protected", [f"{cause}: {remedy}"])
            original = replace(server, text=entries.unwrapped(server, wrapper))
            drafted = entries.reference(self.configuration, self._draft_paths(server)[0])
            is_whole = all(map(os.path.lexists, self._draft_paths(server)))
            needs_drafts = not is_whole and wrapper.value_of("--request") == drafted
            rotated = entries.rotated(self.configuration, server, wrapper)
            if needs_drafts or (rotated and "--observe" not in wrapper.flags):
                return self._changing(server, rotated, original if needs_drafts else None)
        if wrapper := wrapper_of(entry):
            if "--observe" in wrapper.flags:
                return Step(server, "NOT protected", ["it is wrapped with --observe"])
            return Step(server, "unchanged", ["it already runs behind capneg"])
        if problem := entries.obstacle(entry):
            return Step(server, "NOT protected", [problem])
        if entry.get("disabled") is True:
            return Step(server, "skipped", ["it is disabled; run this again when you enable it"])
        if server.project and not server.project.is_dir():
            return Step(server, "skipped", ["its project's folder does not exist"])
        return self._changing(server, self._wrapped(server, follows_project=True), server)

    def _changing(
        self, server: Server, new: entries.Wrapped | None, original: Server | None
    ) -> Step:
        if new is None:
            return Step(server, "protected", original=original)
        text, files, moved = new
        notes = [f"its secrets are kept in {path}: {printable(', '.join(moved))}" for path in files]
        if files and self.configuration.is_shared:
            notes.append("a teammate needs that file too; a variable in the entry would spare it")
        return Step(server, "protected", notes, text, original=original, private_files=files)

    def _restoring(self, server: Server) -> Step:
        wrapper, known = entries.own_wrapper(server.entry), self._journal.get(_key(server))
        if wrapper is None:
            return Step(server, "unchanged", ["`protect` did not wrap it"])
        before = parse_json_file(known.before, server.label) if known else {}
        text = entries.unwrapped(server, wrapper, before.get("type"))
        secrets, kind = entries.secrets_file_of(wrapper), "env" if wrapper.command else "headers"
        is_lost = bool(secrets and not secrets.exists())
        if known and known.after == server.text:
            # The file of secrets may have a newer token than the journal.
            now = parse_json_file(text, server.label).get(kind)
            if not secrets or is_lost or now == before.get(kind):
                text, is_lost = known.before, False
        # Those of a server that has taken a renamed one's name are in the other's record.
        names = {*map(str, self._draft_paths(server)), *(known.drafts if known else ())}
        obsolete = [
            Path(name)
            for record in self._journal.values()
            for name, digest in record.drafts.items()
            if name in names and Path(name).is_file() and _digest(Path(name).read_bytes()) == digest
        ]
        kept = [p for p in self._draft_paths(server) if p.exists() and p not in obsolete]
        notes = [f"{path} is kept" for path in kept]
        if is_lost:
            notes.append(f"{secrets} is missing, so put its secrets back in {kind!r} yourself")
        elif (
            secrets
            and wrapper.command
            and any(
                "${" in str((server.entry.get("env") or {}).get(name))
                for name in read_variables(secrets)
            )
        ):
            notes.append(f"{secrets} is kept, as the entry has a variable in a secret's place")
        elif secrets and entries.is_own_file(self.configuration, secrets):
            obsolete.append(secrets)
        elif secrets:
            notes.append(f"{secrets} is kept, as another copy of the project may use it")
        return Step(server, "restored", notes, text, obsolete=obsolete)

    def _wrapped(self, server: Server, *, follows_project: bool) -> entries.Wrapped:
        configuration, program = self.configuration, str(_program())
        if project := configuration.project:
            # An entry's own PATH is also the one on which its command is sought.
            is_found = shutil.which("capneg") and "PATH" not in (server.entry.get("env") or {})
            program = "capneg"
            if configuration.expands_workspace or not is_found:
                self._needs_launcher = True
                program = entries.reference(configuration, project / OWN_FOLDER / "capneg")
        follows_project = follows_project and server.project is None
        return entries.wrapped(configuration, server, program, follows_project=follows_project)

    def _draft_paths(self, server: Server) -> tuple[Path, Path]:
        stem = self.configuration.drafts_of(server)
        return Path(f"{stem}{entries.REQUEST_ENDING}"), Path(f"{stem}{entries.MAP_ENDING}")

    def _clean_up(self) -> None:
        for step in (each for each in self.steps if each.state == "restored"):
            self._journal.pop(_key(step.server), None)
            for path in step.obsolete:
                path.unlink(missing_ok=True)
                with contextlib.suppress(OSError):
                    path.parent.rmdir()
        self._save_journal()

    def _save_journal(self) -> None:
        if self._journal:
            data = msgspec.json.encode(_Journal(servers=self._journal))
            _write(self._journal_path, data, _PRIVATE)
        else:
            self._journal_path.unlink(missing_ok=True)


def _why(error: Exception, server: Server) -> str:
    entry = server.entry
    if getattr(error, "status", None) == 401:
        if not any(
            "auth" in name.lower() or "key" in name.lower() for name in entry.get("headers") or ()
        ):
            return f"it answers HTTP 401, so {entries.OAUTH}"
        return "it answers HTTP 401: set its headers' variables, and CAPNEG_INPUT_ID for an input"
    return f"it cannot be started or reached: {error}"


def _program() -> Path:
    """This installation's command, by a path that needs no PATH."""
    started = Path(sys.argv[0]).absolute()
    beside = Path(sys.executable).with_name("capneg")
    return started if started.name == "capneg" else beside


def _key(server: Server) -> str:
    return fingerprint(*server.keys)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _rewrite(path: Path, data: bytes) -> None:
    """Through any symbolic link, and with the file's mode and owner."""
    real = path.resolve()
    status = real.stat()
    if status.st_nlink > 1:
        # A new file in its place would leave its other names with the old content.
        real.write_bytes(data)
        return
    _write(real, data, stat.S_IMODE(status.st_mode), (status.st_uid, status.st_gid))


def _write(path: Path, data: bytes, mode: int, owner: tuple[int, int] = (-1, -1)) -> None:
    """Whole or not at all."""
    path.parent.mkdir(mode=0o700 if mode == _PRIVATE else 0o777, parents=True, exist_ok=True)
    write_private(path, data)
    with contextlib.suppress(PermissionError):
        os.chown(path, *owner)
    path.chmod(mode)
