"""The examples and the benchmark are run as a user runs them. No test asserts a time."""

import asyncio
import json
import os
import shutil
import sys
from typing import Annotated

import pytest

import capneg
from capneg_ops.bench.revocation import percentiles
from tests.sidecar.support import sidecar_of
from tests.support.processes import CAPNEG, ROOT, background, cli
from tests.support.stack import running_stack
from tests.support.waiting import wait_for

EXAMPLES = ROOT / "examples"
TSX = EXAMPLES / "typescript" / "node_modules" / "tsx"

STORY = """\
The planner looks for a provider, and negotiates.
  coder: agreed
The coder checks each call. Its transport says who is calling.
  write the source: allowed for planner
  write the tests: denied, not_granted
  open a shell: denied, not_granted
  use another's token: denied, wrong_holder
The planner delegates the testing.
  the tester hears: agreed, with coder
The tester calls over HTTP, and proves its key each time.
  run the tests: allowed for tester
  replay that call: denied, bad_proof
  read the source: denied, not_granted
The planner revokes its own grant, and the child dies with it.
  the tester hears: revoked, by ancestor
  write the source: denied, revoked
  run the tests: denied, revoked
"""


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    policy = capneg.load(EXAMPLES / "delegation-policy.yaml")
    with running_stack(tmp_path_factory.mktemp("examples"), policy, "--workers", 1) as running:
        yield running


@pytest.fixture
async def typescript(stack):
    """Runs the TypeScript agent as a new planner, and gives the lines that it printed."""
    if not (shutil.which("node") and TSX.exists()):
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("this needs Node, and `npm install` in examples/typescript")
    (name,) = await stack.enrol("planner")

    async def run(*arguments, code=0, sidecar=None):
        script = ["call.ts"] if sidecar else ["agent.ts", stack.creds(name)]
        command = ["--import", "tsx", *script, *arguments]
        options = {"program": "node", "cwd": EXAMPLES / "typescript", "code": code}
        options["env"] = {"SIDECAR": sidecar} if sidecar else None
        return (await asyncio.to_thread(cli, *command, **options)).stdout.splitlines()

    run.name = name
    return run


def test_the_starter_documents_lead_to_a_first_grant(tmp_path):
    cli("init", cwd=tmp_path)
    up = [CAPNEG, "up", "--dir", "stack", "--policy", "policy.yaml", "--workers", 1]
    with background(up, tmp_path / "up.log", cwd=tmp_path):
        wait_for((tmp_path / "stack" / "stack.json").exists)
        cli("enroll", "coder", "planner", "--dir", "stack", cwd=tmp_path)
        shown = cli(EXAMPLES / "negotiate.py", program=sys.executable, cwd=tmp_path)
    assert shown.stdout.split() == ["agreed", "True", "False"]


def offer(name):
    protocols = [{"name": "mcp", "versions": ["2025-11-25"]}]
    return {"agent": name, "protocols": protocols, "tools": ["read_file", "bash"]}


def test_a_planner_delegates_to_a_tester_and_takes_it_back(stack, tmp_path):
    (tmp_path / "stack").symlink_to(stack.folder)
    stack.command("enroll", "planner", "coder", "tester")
    assert cli(EXAMPLES / "delegation.py", program=sys.executable, cwd=tmp_path).stdout == STORY


async def test_typescript_retries_until_the_provider_approves_and_verifies_its_grant(
    stack, typescript, coder
):
    await coder.advertise(offer(coder.name), approve=lambda inquiry: True)
    printed = await typescript(coder.name, "read_file")
    (record,) = await stack.records(typescript.name)
    assert printed == ["agreed", f"verified grant {record.id}: read_file for 300 s"]


async def test_typescript_reports_a_refusal(typescript, coder):
    await coder.advertise(offer(coder.name))
    printed = await typescript(coder.name, "read_file", "bash:rm", code=1)
    assert printed == ["rejected", "tool:bash:rm: not_available"]


@pytest.mark.environment
async def test_typescript_denies_a_grant_that_restricts_calls(typescript, coder):
    await coder.advertise(offer(coder.name) | {"confirm": [{"tool": "read_file"}]})
    assert await typescript(coder.name, "read_file", code=1) == ["agreed"]


async def test_typescript_calls_through_the_sidecar(stack, typescript, coder):
    async def run_tests(suite: str) -> dict:
        return {"suite": suite, "caller": capneg.caller().name}

    rules = {"run_tests": {"suite": {"one_of": ["unit"]}}}
    await coder.serve([run_tests], descriptor={"arguments": rules})
    async with stack.connect(typescript.name) as agent, sidecar_of(agent) as sidecar:
        call = coder.name, "run_tests"
        (result,) = await typescript(*call, '{"suite": "unit"}', sidecar=sidecar.url)
        (denial,) = await typescript(*call, '{"suite": "all"}', sidecar=sidecar.url, code=1)
    assert json.loads(result) == {"suite": "unit", "caller": agent.name}
    assert "'suite' is not allowed" in denial


@pytest.mark.environment
async def test_typescript_asks_for_the_scope_that_a_path_needs(stack, typescript, coder):
    async def read_file(path: Annotated[str, capneg.READ]) -> str:
        return path

    await coder.serve([read_file])
    async with stack.connect(typescript.name) as agent, sidecar_of(agent) as sidecar:
        call = coder.name, "read_file", '{"path": "/project/a.py"}'
        (result,) = await typescript(*call, '{"read": ["/project/**"]}', sidecar=sidecar.url)
        (denial,) = await typescript(*call, sidecar=sidecar.url, code=1)
    assert result == '"/project/a.py"'
    assert "none was asked for" in denial


def test_the_revocation_benchmark_runs_and_cleans_up(tmp_path):
    command = ["-m", "capneg_ops.bench.revocation", "--count", 3, "--json"]
    figures = json.loads(
        cli(*command, program=sys.executable, env={"TMPDIR": str(tmp_path)}).stdout
    )
    assert (figures["guards"], figures["revocations"]) == (20, 3)
    assert list(figures["denied_ms"]) == ["p50", "p99", "max"]
    assert not list(tmp_path.iterdir())


def test_percentiles_are_by_nearest_rank():
    assert percentiles(range(500, 0, -1)) == {"p50": 250, "p99": 495, "max": 500}
    assert percentiles([7]) == {"p50": 7, "p99": 7, "max": 7}
