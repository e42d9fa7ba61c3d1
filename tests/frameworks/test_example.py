"""examples/frameworks, with each of its programs in a process of its own."""

import ast
import contextlib
import json
import re
import sys

import pytest

import capneg
from tests.support.processes import CAPNEG, ROOT, background, cli
from tests.support.stack import running_stack
from tests.support.waiting import wait_for

EXAMPLE = ROOT / "examples" / "frameworks"


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    policy = capneg.load(EXAMPLE / "policy.yaml")
    with running_stack(tmp_path_factory.mktemp("frameworks"), policy, "--workers", 1) as running:
        yield running


def test_an_orchestrator_delegates_to_two_other_frameworks_and_curl_checks(stack, tmp_path):
    def creds(name):
        return {"CAPNEG_CREDS": str(stack.creds(name))}

    def printed(name, pattern):
        text = (tmp_path / name).read_text()
        assert "Traceback" not in text, text
        return re.search(pattern, text)

    stack.command("enroll", "orchestrator", "billing", "mailer", "clerk")
    commands = {name: [sys.executable, EXAMPLE / f"{name}.py"] for name in ("billing", "mailer")}
    with contextlib.ExitStack() as running:
        for name, command in (commands | {"clerk": [CAPNEG, "sidecar"]}).items():
            running.enter_context(background(command, tmp_path / name, creds(name)))
        url = wait_for(lambda: printed("clerk", r"http://\S+"))[0]
        for name in commands:
            wait_for(lambda name=name: printed(name, "serving"))
        story = cli(EXAMPLE / "orchestrator.py", program=sys.executable, env=creds("orchestrator"))
        checked = cli(url, program=EXAMPLE / "clerk.sh")
    denied, *done = story.stdout.splitlines()
    assert re.fullmatch(r"settle: Denied \(not_granted\): .*'amount'.* from 0 to 50", denied)
    assert done == [
        "settle: Refunded $50 for A-1.",
        "notify: Sent to ada@customer.example: We have dealt with order A-1.",
    ]
    assert json.loads(checked.stdout) == {"result": 50}


def lines_of_capneg(source):
    """Each line of a statement that imports capneg, or uses it or a variable that came from it."""
    lines = set()
    for function in ast.parse(source).body:
        names = {"capneg"}
        for node in ast.walk(function):
            if isinstance(node, ast.Import | ast.ImportFrom):
                if "capneg" in ast.unparse(node):
                    # Or the names that it brings in would go uncounted.
                    assert re.fullmatch(r"import capneg[\w.]*", ast.unparse(node))
                    lines.add(node.lineno)
            elif isinstance(node, ast.stmt):
                heads = node.items if isinstance(node, ast.AsyncWith | ast.With) else [node]
                if hasattr(heads[0], "body"):
                    continue
                parts = [part for head in heads for part in ast.walk(head)]
                used = [part for part in parts if isinstance(part, ast.Name)]
                if names & {each.id for each in used}:
                    last = max(getattr(part, "end_lineno", 0) for part in parts)
                    lines.update(range(node.lineno, last + 1))
                    names |= {each.id for each in used if isinstance(each.ctx, ast.Store)}
    return lines


@pytest.mark.parametrize("program", ["orchestrator.py", "billing.py", "mailer.py", "clerk.sh"])
def test_each_program_needs_at_most_five_lines_of_capneg(program):
    source = (EXAMPLE / program).read_text()
    if program.endswith(".py"):
        lines = lines_of_capneg(source)
        assert lines >= {n for n, line in enumerate(source.splitlines(), 1) if "capneg" in line}
    else:
        lines = [
            each for each in source.splitlines() if each and not each.startswith(("#", "set "))
        ]
    assert 0 < len(lines) <= 5
