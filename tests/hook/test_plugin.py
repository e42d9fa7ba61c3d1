"""The plugin's own command line, run by a shell as Claude Code runs it."""

import asyncio
import json
import os
import subprocess

import pytest

from capneg._hook.tools import OWN_SKILL
from tests.hook.support import KEY, event, narrow
from tests.support.manual import example
from tests.support.processes import CAPNEG, ROOT, environment
from tests.support.proxy import proxy_to
from tests.support.waiting import PATIENCE

PLUGIN = ROOT / "examples" / "claude-code-plugin"
(GROUP,) = json.loads((PLUGIN / "hooks/hooks.json").read_text())["hooks"]["PreToolUse"]
(HANDLER,) = GROUP["hooks"]
PATH = f"{CAPNEG.parent}:{os.environ['PATH']}"


def run_hook(project, variables):
    call = json.dumps(event(project, "Read", {"file_path": "README.md"}))
    return subprocess.run(
        ["/bin/sh", "-c", HANDLER["command"]],
        input=call,
        env=environment({"PATH": PATH} | variables),
        cwd=project,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        check=False,
    )


def test_the_parts_name_each_other():
    plugin, market = (
        json.loads((PLUGIN / ".claude-plugin" / name).read_text())
        for name in ("plugin.json", "marketplace.json")
    )
    assert [(each["name"], each["source"]) for each in market["plugins"]] == [
        (plugin["name"], "./")
    ]
    (skill,) = PLUGIN.glob("skills/*/SKILL.md")
    assert f"{plugin['name']}:{skill.parent.name}" == OWN_SKILL
    assert skill.read_text().startswith(f"---\nname: {skill.parent.name}\n")
    # From Claude Code 2.1.295, `onFailure` covers a Python that hangs before it sets its deadline.
    assert (GROUP["matcher"], HANDLER["onFailure"], HANDLER["timeout"]) == ("*", "block", 60)


@pytest.mark.parametrize("program", [None, "exit 1", "kill -9 $$"])
def test_a_missing_or_dying_program_blocks(project, tmp_path, program):
    if program:
        (tmp_path / "capneg").write_text(f"#!/bin/sh\n{program}\n")
        (tmp_path / "capneg").chmod(0o755)
    assert run_hook(project, {"PATH": str(tmp_path)}).returncode == 2


def test_a_call_within_the_binding_passes_in_silence(project):
    variables = {"CAPNEG_BINDING": str(narrow(project)[1]), "CAPNEG_SECRET_KEY": KEY}
    done = run_hook(project, variables)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


async def test_a_broker_that_hangs_blocks_at_the_deadline(stack, project):
    (name,) = await stack.enrol("coder")
    async with proxy_to(stack.info["nats_url"]) as proxy:
        proxy.cut()
        variables = {"CAPNEG_GRANT": "eyJ", "CAPNEG_CREDS": str(stack.creds(name))}
        variables |= {"CAPNEG_NATS_URL": proxy.url, "CAPNEG_HOOK_TIMEOUT": "1"}
        done = await asyncio.to_thread(run_hook, project, variables)
    assert (done.returncode, done.stdout) == (2, "")
    assert "(timeout)" in done.stderr


def test_the_request_in_the_docs_is_all_that_the_plugin_needs(hook, project, monkeypatch):
    monkeypatch.setenv("CLAUDE_PROJECT_DIR", str(project))
    (project / ".capneg").mkdir()
    request = example("docs/claude-code.md", "forbid:")
    (project / ".capneg/hook.yaml").write_text(request)
    done = run_hook(project, {})
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    for name in ("secrets/key", ".env", "src/.env.production"):
        assert "(not_granted)" in hook([], "Read", {"file_path": name})
    assert hook([], "Read", {"file_path": ".env.example"}) == ""


@pytest.mark.environment
def test_a_call_that_passes_the_deadline_is_told_how_to_narrow_it():
    command = [CAPNEG, "hook", "--hook-timeout=0.1"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert b"add -n COUNT to a git log" in process.stderr.read()
    assert process.returncode == 2
