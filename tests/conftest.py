import contextlib
import gc
from pathlib import Path

import pytest

from tests.support.stack import EVERYTHING, running_stack
from tests.support.wire import wire_agent

TESTS = Path(__file__).parent


def only(burst):
    """An allowance that does not refill within a test."""
    return {"per_second": 0.001, "burst": burst}


POLICY = {
    "rules": [
        {"name": "open", "match": {"requester": "planner*"}, "allow": EVERYTHING},
        {
            "name": "guests",
            "match": {"requester": "guest*", "provider": "coder*"},
            "allow": {"tools": ["read_*"], "scope": {"read": ["/public/**"]}},
        },
        {
            "name": "by-label",
            "match": {"requester_labels": {"team": "red"}, "provider_labels": {"tier": "prod*"}},
            "allow": {"tools": ["deploy"]},
        },
        {"name": "leads", "match": {"requester": "planner-lead*"}, "max_delegation_depth": 2},
        {
            "name": "testers",
            "match": {"requester": "tester*"},
            "allow": EVERYTHING,
            "deny": {"tools": ["deploy"]},
            "max_delegation_depth": 5,
        },
        {"name": "vetted", "match": {"provider": "vetted*"}, "approve_changes": ["*_file"]},
        {
            "name": "skills",
            "match": {"requester": "reviewer*", "provider": "coder*"},
            "skill_tools": {
                "review": {"tools": ["read_*"], "scope": {"read": ["/project/**"]}},
                "ship": {"tools": ["deploy"]},
            },
        },
        {"name": "modern", "match": {"provider": "modern*"}, "min_versions": {"a2a": "1.0"}},
        {"name": "limited", "match": {"requester": ["rationed*", "paced*"]}, "allow": EVERYTHING},
        {"name": "lax", "match": {"requester": "rationed*"}, "rate_limit": {"burst": 50}},
        {"name": "strict", "match": {"requester": "rationed*"}, "rate_limit": only(3)},
        {
            "name": "paced",
            "match": {"requester": "paced*"},
            "rate_limit": {"per_second": 10, "burst": 1},
        },
        {"name": "dear", "match": {"provider": "dear*"}, "rate_limit": only(1)},
        {"name": "frail", "match": {"provider": "frail*"}, "provider_rate_limit": only(2)},
        {"name": "baseline", "deny": {"tools": ["bash:rm"]}},
    ]
}


ENVIRONMENT = (
    "archive/",
    "bench/test_command.py",
    "broker/test_survival.py",
    "broker/test_worker.py",
    "cli/test_install.py",
    "cli/test_run_script.py",
    "cli/test_up.py",
    "dashboard/test_lists.py",
    "dashboard/test_page.py",
    "dashboard/test_proxies.py",
    "dashboard/test_visitors.py",
    "deployment/",
    "faults/test_clusters.py",
    "faults/test_links_and_clocks.py",
    "faults/test_servers.py",
    "faults/test_soak.py",
    "formats/test_released_client.py",
    "frameworks/",
    "gateway/test_conformance.py",
    "gateway/test_deploys.py",
    "gateway/test_http_servers.py",
    "gateway/test_real_servers.py",
    "gateway/test_serve_live.py",
    "telemetry/test_prometheus.py",
    "test_examples.py",
    "traps/test_nats.py",
    "traps/test_redis.py",
)
"""The second tier: what tests other programs, or how capneg is installed and run among them.

A test in any other file joins it with the mark `environment`.
"""

SLOWEST = (
    *("test_conformance", "test_deploys"),
    *("test_real_servers", "test_install", "test_links_and_clocks", "test_servers"),
    *("test_clusters", "test_prometheus", "test_serve", "test_decisions", "test_verification"),
    *("test_lifecycle_model", "test_forks_and_exits", "test_operating", "test_presence"),
    *("test_webhooks", "test_connect", "test_enforcement", "test_bad_messages", "test_exchange"),
)


def pytest_configure(config):
    config.addinivalue_line("markers", "sampled: runs in both tiers, with fewer seeds in the first")


def pytest_ignore_collect(collection_path, config):
    """The first tier does not import the second tier's files, some of which load large SDKs."""
    name = collection_path.as_posix().removeprefix(f"{TESTS.as_posix()}/")
    return (config.option.markexpr == "not environment" and name.startswith(ENVIRONMENT)) or None


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the test files import stays to the end, and each full collection would walk it all."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(50_000)
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.removeprefix("tests/").startswith(ENVIRONMENT):
            item.add_marker("environment")
    # The shared stack uses a little of a core even when idle, so its files come last. Within each
    # part the long files lead, as one that starts last would run alone.
    sharing = {item.path for item in items if uses_shared_stack(item)}
    items.sort(key=lambda item: (item.path in sharing, item.path.stem not in SLOWEST))


def uses_shared_stack(item):
    """A file may have a `stack` of its own."""
    return "stack" in item.fixturenames and not hasattr(item.module, "stack")


@pytest.fixture(scope="session")
def stack(tmp_path_factory):
    """Two workers, shared by the tests that neither break a server nor change the policy."""
    with running_stack(tmp_path_factory.mktemp("stack"), POLICY) as running:
        running.enrols_ahead = ("coder", "planner", "tools")
        yield running


@pytest.fixture
async def coder(stack):
    (name,) = await stack.enrol("coder")
    async with stack.connect(name) as agent:
        await agent.advertise({"agent": name, "version": "1.0", "tools": ["read_file", "bash"]})
        yield agent


@pytest.fixture
async def planner(stack):
    (name,) = await stack.enrol("planner")
    async with stack.connect(name, timeout=30) as agent:
        yield agent


@pytest.fixture
async def join(stack):
    """Enrols and connects an agent whose name starts so."""
    async with contextlib.AsyncExitStack() as agents:

        async def connected(prefix):
            (name,) = await stack.enrol(prefix)
            return await agents.enter_async_context(stack.connect(name, timeout=30))

        yield connected


@pytest.fixture
async def wire(stack):
    (name,) = await stack.enrol("planner")
    async with wire_agent(stack.creds(name)) as agent:
        yield agent


@pytest.fixture(scope="session", autouse=True)
def own_state_folder(tmp_path_factory):
    """Gateways list their files there, and tests are not to meet the user's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield
