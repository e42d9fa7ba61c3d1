"""The whole process of `capneg check` and `capneg hook`, against the command of the peer.

Each is started in turn with the peer's, with its bytecode cached as an installed package has it.
"""

import asyncio
import json
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Final, NamedTuple

import yaml

from capneg import manifest
from capneg._environment import child_environment
from capneg_ops.bench.harness import Measurement, Target, running_testbed
from capneg_ops.bench.workload import Workload

_PEER: Final = "agent-capability-negotiation"
_TARGET: Final = Target("at most", 2)
_SECONDS: Final = 12
_FEWEST_ROUNDS: Final = 3
_KEY: Final = "the benchmark's key"
_TOOLS: Final = ["read_file", "write_file", "bash:git"]


class _Invocation(NamedTuple):
    words: list[str | Path]
    input: str = ""
    status: int = 0
    says: str = ""


async def measure(workload: Workload, quick: bool) -> list[Measurement]:
    with tempfile.TemporaryDirectory(prefix="capneg-bench-") as folder:
        return await _measure(await asyncio.to_thread(Path(folder).resolve), workload, quick)


async def _measure(folder: Path, workload: Workload, quick: bool) -> list[Measurement]:
    project = folder / "project"
    scope = {"read": [f"{project}/**"], "write": [f"{project}/src/**"]}
    terms = {"tools": _TOOLS, "scope": scope}
    forbid = [f"{project}/secrets"]
    offer = manifest.create_manifest(
        "coder", _TOOLS, scope=scope | {"forbid": forbid}, secret_key=_KEY
    )
    policy = {"rules": [{"name": "all", "allow": terms}]}
    async with running_testbed(policy, ["planner", "coder"]) as testbed:
        planner, coder = await testbed.connect("planner"), await testbed.connect("coder")
        await coder.advertise({"agent": "coder", **terms})
        asking = {"agent": "planner", "require": terms, "forbid": forbid}
        grant = await planner.negotiate("coder", asking)
        granted = ["--grant", _write(folder / "grant", grant.token)]
        modes = {
            "a binding": _binding(folder, offer),
            "a grant and --jwks": [*granted, "--jwks", str(testbed.folder.path / "jwks.json")],
            "a grant and --creds": [*granted, "--creds", str(testbed.credentials("coder"))],
        }
        return await asyncio.to_thread(_rows, folder, offer, modes, workload, quick)


def _rows(
    folder: Path,
    offer: manifest.CapabilityManifest,
    modes: dict[str, list[str]],
    workload: Workload,
    quick: bool,
) -> list[Measurement]:
    project = folder / "project"
    (project / "src").mkdir(parents=True)
    _write(project / "src/app.py", "")
    environment = child_environment()
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    if not quick:
        # Neither side may be able to write beside its source.
        environment["PYTHONPYCACHEPREFIX"] = str(folder / "bytecode")

    runs = dict(_checks(folder, workload))
    for mode, flags in modes.items():
        runs[f"hook, Read with {mode}"] = _hook(flags, project, "src/app.py")
        if not quick:
            denial = _hook(flags, project, "secrets/key")
            _cost(denial._replace(status=2, says="denied (not_granted)"), environment)
    if peer := _peer(folder, offer):
        runs[_PEER] = peer

    costs = _time_interleaved(runs, environment, quick)
    theirs = costs.pop(_PEER, None)
    return [
        Measurement(
            name=f"capneg {name}",
            unit="ms",
            value=ours,
            baseline=_PEER,
            baseline_value=theirs,
            target=_TARGET,
        )
        for name, ours in costs.items()
    ]


def _time_interleaved(
    runs: dict[str, _Invocation], environment: dict[str, str], quick: bool
) -> dict[str, float]:
    """The median milliseconds. The first round only fills the caches."""

    def one_round() -> dict[str, float]:
        return {name: _cost(run, environment) for name, run in runs.items()}

    deadline = time.monotonic() + _SECONDS
    first = one_round()
    if quick:
        return first
    rounds: list[dict[str, float]] = []
    while len(rounds) < _FEWEST_ROUNDS or time.monotonic() < deadline:
        rounds.append(one_round())
    return {name: statistics.median(each[name] for each in rounds) for name in runs}


def _cost(run: _Invocation, environment: dict[str, str]) -> float:
    started = time.perf_counter()
    done = subprocess.run(
        run.words, input=run.input, env=environment, capture_output=True, text=True, check=False
    )
    cost = 1000 * (time.perf_counter() - started)
    said = done.stdout + done.stderr
    if done.returncode != run.status or run.says not in said:
        command = " ".join(map(str, run.words))
        raise RuntimeError(f"{command} ended with {done.returncode}, and said: {said[:2000]}")
    return cost


def _checks(folder: Path, workload: Workload) -> Iterator[tuple[str, _Invocation]]:
    documents = {
        "request": workload.whole_request("planner"),
        "descriptor": workload.descriptor("coder"),
        "policy": workload.policy,
    }
    for syntax, spell in (("JSON", json.dumps), ("YAML", yaml.safe_dump)):
        request, descriptor, policy = (
            _write(folder / f"{name}.{syntax.lower()}", spell(document))
            for name, document in documents.items()
        )
        words = _capneg("check", request, descriptor, "--policy", policy)
        yield f"check, {syntax}", _Invocation(words, says="planner asks coder: ")


def _binding(folder: Path, offer: manifest.CapabilityManifest) -> list[str]:
    bound = manifest.bind(
        manifest.advertise(manifest.issue_query("planner", "coder"), offer),
        agreed_scope_read=offer.scope["read"],
        agreed_scope_write=offer.scope["write"],
        secret_key=_KEY,
    )
    path = _write(folder / "bound.json", json.dumps(bound.to_dict()))
    return ["--binding", path, "--secret-key-file", _write(folder / "key", _KEY)]


def _hook(flags: list[str], project: Path, operand: str) -> _Invocation:
    event = {
        "hook_event_name": "PreToolUse",
        "cwd": str(project),
        "tool_name": "Read",
        "tool_input": {"file_path": operand},
    }
    return _Invocation(_capneg("hook", *flags), json.dumps(event))


def _peer(folder: Path, offer: manifest.CapabilityManifest) -> _Invocation | None:
    if not (script := _script(_PEER)):
        return None
    path = _write(folder / "manifest.json", json.dumps(offer.to_dict()))
    words = ["negotiate", "diff-report", "--manifest", path, "--requires-tools", "read_file"]
    return _Invocation([script, *words], says='"ok_count": 1')


def _capneg(*words: str) -> list[str | Path]:
    script = _script("capneg")
    return [script, *words] if script else [sys.executable, "-m", "capneg_ops", *words]


def _script(name: str) -> str | None:
    return shutil.which(name, path=sysconfig.get_path("scripts"))


def _write(path: Path, text: str) -> str:
    path.write_text(text)
    return str(path)
