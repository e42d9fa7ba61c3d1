"""The whole process of `capneg check` and `capneg hook`, in turn with the command of the peer."""

import asyncio
import json
import shutil
import subprocess
import sysconfig
import time
from pathlib import Path
from statistics import median
from typing import Final

from capneg import manifest
from capneg._environment import child_environment
from capneg._files import write_json
from capneg_ops.bench.harness import CAPNEG, Measurement, Target, running_testbed
from capneg_ops.bench.workload import Workload

_PEER: Final = "agent-capability-negotiation"
_ROUNDS: Final = 10


async def measure(workload: Workload, quick: bool) -> list[Measurement]:
    terms = {"tools": ["read_file"], "scope": {"read": ["/project/**"]}}
    policy = {"rules": [{"name": "all", "allow": terms}]}
    async with running_testbed(policy, ["planner"]) as testbed:
        await testbed.provide({"agent": "coder", **terms})
        grant = await (await testbed.connect("planner")).negotiate("coder", {"require": terms})
        folder = testbed.folder.path
        (folder / "grant").write_text(grant.token)
        write_json(folder / "request.json", workload.whole_request("planner"))
        write_json(folder / "offer.json", workload.descriptor("coder"))
        write_json(folder / "rules.json", workload.policy)
        offer = manifest.create_manifest("coder", ["read_file"])
        write_json(folder / "manifest.json", offer.to_dict())
        hook = *CAPNEG, "hook", "--grant", "grant"
        commands: dict[str, tuple[str, ...]] = {
            "check": (*CAPNEG, "check", "request.json", "offer.json", "--policy", "rules.json"),
            "hook --jwks": (*hook, "--jwks", "jwks.json"),
            "hook --creds": (*hook, "--creds", "agents/coder.creds"),
        }
        if peer := shutil.which(_PEER, path=sysconfig.get_path("scripts")):
            flags = "--manifest", "manifest.json", "--requires-tools", "read_file"
            commands[_PEER] = (peer, "negotiate", "diff-report", *flags)
        times: dict[str, list[float]] = {name: [] for name in commands}
        for _ in range(1 if quick else _ROUNDS):
            for name, words in commands.items():
                times[name].append(await asyncio.to_thread(_millis, words, folder))
    theirs = median(times.pop(_PEER)) if peer else None
    return [
        Measurement(f"capneg {name}", "ms", median(ours), _PEER, theirs, Target("at most", 2))
        for name, ours in times.items()
    ]


def _millis(words: tuple[str, ...], folder: Path) -> float:
    # Bytecode is cached, as an installed package has it. Neither may write beside its source.
    cached = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder / "bytecode")}
    call = {"tool_name": "Read", "tool_input": {"file_path": "/project/app.py"}, "cwd": "/project"}
    event = json.dumps({"hook_event_name": "PreToolUse", **call}).encode()
    environment, started = child_environment() | cached, time.perf_counter()
    subprocess.check_output(words, input=event, cwd=folder, env=environment)
    return 1000 * (time.perf_counter() - started)
