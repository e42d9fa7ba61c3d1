"""What the README and the docs show is run."""

import ast
import re
import shutil
import subprocess
import sys
import textwrap

import jwt
import msgspec
import pytest

import capneg
from tests.support.documents import needing
from tests.support.processes import CAPNEG, ROOT, background, cli
from tests.support.waiting import wait_for


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.environment
def test_the_readme_leads_to_a_first_grant(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples", ignore=shutil.ignore_patterns("typescript"))
    programs = {"./ops/run": CAPNEG, ".venv/bin/python": sys.executable}
    offline, (up,), online = (
        [[programs[line.split()[0]], *line.split()[1:]] for line in block.splitlines()]
        for block in blocks("README.md", "sh")[1:]
    )
    for _, *arguments in offline:
        cli(*arguments)
    subprocess.run([sys.executable, "-c", blocks("docs/python.md", "python")[0]], check=True)
    with background(up, tmp_path / "up.log"):
        wait_for((tmp_path / "stack" / "stack.json").exists)
        _, example, audit = (cli(*rest, program=first).stdout for first, *rest in online)

    (shown,) = blocks("README.md", "python")
    assert textwrap.indent(shown, "    ") in (ROOT / "examples" / "negotiate.py").read_text()
    assert example.split() == re.findall(r"# (\w+)", shown)
    assert "agreed    planner -> coder" in audit


async def test_the_readmes_call_passes_and_then_is_denied(planner, coder):
    (shown,) = (each for each in blocks("README.md", "py") if ".serve(" in each)
    code = compile(shown, "README.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    with pytest.raises(capneg.Denied, match="amount"):
        await eval(code, names := {"planner": planner, "coder": coder})
    assert await names["grant"].call("refund", {"order": "A", "amount": 1}) == "refunded 1.0 of A"


def test_the_documents_in_the_manual_agree_in_part(tmp_path):
    documents = []
    for text in blocks("docs/documents.md", "yaml"):
        (tmp_path / "document.yaml").write_text(text)
        documents.append(capneg.load(tmp_path / "document.yaml"))
    descriptor, request, policy, profiles, brief, deprecating = documents
    everything = {"agent": "planner", "want": {"tools": "*"}}
    assert capneg.decide(everything, brief, profiles).agreed.tools == ("read_file", "search")
    assert capneg.decide(everything, deprecating, now=2e9).agreed.tools == ("search_v2",)
    decision = capneg.decide(request, descriptor, policy)
    assert (decision.outcome, decision.tier) == ("partial", 0)
    assert decision.allows(write="/project/src/a.py")
    intern = capneg.decide(request, descriptor, policy, requester_labels={"role": "intern"})
    assert not intern.allows(write="/project/src/a.py")
    assert intern.allows(read="/project/src/a.py")
    shown = msgspec.json.decode(blocks("docs/decisions.md", "json")[0], type=capneg.Decision)
    refused = capneg.decide(request | {"want": {"tools": "bash:rm"}}, descriptor, policy)
    assert shown.findings[0] in refused.findings


async def test_the_manuals_verifier_accepts_only_the_holder(planner, coder):
    names = {}
    exec(blocks("docs/grants.md", "python")[0], names)
    grant = await planner.negotiate(coder.name, needing(planner))
    arguments, broker = (grant.token, await coder.jwks()), {"issuer": coder.issuer}
    agreed = names["verify"](*arguments, **broker, provider=coder.name, caller=planner.name)
    assert agreed["tools"] == ["read_file"]
    with pytest.raises(jwt.InvalidTokenError):
        names["verify"](*arguments, **broker, provider=coder.name, caller="another")
