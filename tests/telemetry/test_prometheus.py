"""A real Prometheus scrapes two workers, and answers each query of the dashboard and the alerts."""

import asyncio
import contextlib
import json
import os
import secrets
import shutil
import subprocess
import time
from dataclasses import dataclass
from urllib.parse import urlencode, urlsplit

import pytest
import yaml

from capneg_ops.stack.network import free_ports
from capneg_workers.store import grants
from capneg_workers.store.layout import DECISIONS
from capneg_workers.telemetry.labels import PURPOSES
from tests.support.disk import MIB, report_disk, without_archiver
from tests.support.documents import decision_of, needing, offering
from tests.support.processes import ROOT, background, frozen
from tests.support.stack import http_get, read_metrics, running_stack
from tests.support.waiting import eventually, until, wait_for
from tests.support.wire import now, wire_agent

RULES = ROOT / "ops" / "prometheus" / "alerts.yml"
ALERTS = {
    rule["alert"]: rule["expr"]
    for group in yaml.safe_load(RULES.read_text())["groups"]
    for rule in group["rules"]
}
DASHBOARD = json.loads((ROOT / "ops" / "grafana" / "dashboards" / "capneg.json").read_text())
MCP = [{"name": "mcp", "versions": ["2025-06-18"]}]
HOMEMADE = [{"name": "homemade", "versions": ["7"]}]
BACKDATED = 11_000
"""Milliseconds. It puts a duration in the bucket from 10 to 30 s, whatever the machine's speed."""
SAMPLES = 30
"""With so many in a window, Prometheus extrapolates a count by less than 8%."""


def program(name):
    if not (found := shutil.which(name)):
        assert os.environ.get("CI") != "true", f"CI must have {name}"
        pytest.skip(f"{name} is not installed")
    return found


@dataclass
class Between:
    low: float
    high: float
    __hash__ = None

    def __eq__(self, value):
        return self.low - 1e-9 <= value <= self.high + 1e-9


def count(events, seconds=1):
    return Between(events / seconds, 1.08 * events / seconds)


def counts(events, seconds=1):
    return {name: count(number, seconds) for name, number in events.items()}


def share(part, whole):
    return pytest.approx(part / whole, rel=0.08)


def backdated(quantile):
    return pytest.approx(10 + 20 * quantile)


class Prometheus:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"

    def query(self, expression, at=None):
        form = urlencode({"query": expression, "time": f"{at or time.time():.3f}"})
        found = json.loads(http_get(f"{self.url}/api/v1/query?{form}"))["data"]["result"]
        return [(each["metric"], float(each["value"][1])) for each in found]

    def values(self, expression, at=None):
        return {" ".join(labels.values()): value for labels, value in self.query(expression, at)}

    def is_ready(self):
        with contextlib.suppress(OSError):
            return http_get(f"{self.url}/-/ready")
        return False

    async def scraped(self):
        """A moment, now past, at which both workers' figures were from after this call."""
        since = time.time()

        def moment():
            at = round(time.time(), 3)
            # Until a later scrape is in, one that began before `at` may still be under way.
            wait_for(lambda: self.query(f"count(timestamp(up) > {at}) == 2"))
            return self.query(f"count(up == 1 and timestamp(up) > {since}) == 2", at) and at

        return await eventually(moment)


@contextlib.contextmanager
def scraping(stack, folder):
    targets = [urlsplit(url).netloc for url in stack.info["metrics_urls"]]
    job = {"job_name": "capneg-workers", "static_configs": [{"targets": targets}]}
    config = {"global": {"scrape_interval": "250ms"}, "scrape_configs": [job]}
    (folder / "prometheus.yml").write_text(json.dumps(config | {"rule_files": [str(RULES)]}))
    (port,) = free_ports(1)
    flags = [
        f"--config.file={folder / 'prometheus.yml'}",
        f"--storage.tsdb.path={folder / 'tsdb'}",
        f"--web.listen-address=127.0.0.1:{port}",
    ]
    with background([program("prometheus"), *flags], folder / "prometheus.log"):
        prometheus = Prometheus(port)
        wait_for(prometheus.is_ready)
        yield prometheus


@dataclass
class Traffic:
    stack: object
    planner: object
    """The real client, of the type `assistant`. The others speak the protocol themselves."""
    bot: object
    coder: object
    confirmed: int = 0

    async def advertise(self):
        """No heartbeat runs in the background, where it could meet the faults made below."""
        offer = offering(self.coder, "read_file", "bash", protocols=MCP + HOMEMADE)
        await self.coder.send(self.coder.message("advertise", generation=1, descriptor=offer))

    async def grant(self, protocols=MCP, **more):
        request = needing(self.bot) | {"protocols": protocols} | more
        message = self.bot.negotiation(self.coder.name, request, started=now() - BACKDATED)
        reply = await self.bot.send(message)
        assert reply["token"]
        return reply["id"], message

    async def confirm(self):
        message = self.coder.message("confirm", after=self.confirmed, complete=True)
        self.confirmed = (await self.coder.send(message))["after"]

    async def warm_up(self):
        """Until each worker has each histogram, since a rate needs a sample to start from."""
        stages = [("capneg_revocation_lag_seconds_count", s) for s in ("pushed", "confirmed")]
        wanted = {("capneg_time_to_agreement_seconds_count",), *stages}

        async def is_warm():
            await self.advertise()
            grant_id, _ = await self.grant()
            await self.bot.send(self.bot.message("revoke", grant_id=grant_id, reason=""))
            await self.confirm()
            return all(wanted <= set(read_metrics(url)) for url in self.stack.info["metrics_urls"])

        await until(is_warm)
        await self.search()

    async def negotiate(self):
        """8 agreed, 2 partial, 4 rejected, 1 invalid, 1 unavailable; 11 hits and 4 misses."""
        bot, planner, provider = self.bot, self.planner, self.coder.name
        await self.advertise()
        for _ in range(6):
            _, message = await self.grant()
        await bot.send(bot.again(message))
        await self.grant(HOMEMADE)
        for _ in range(2):
            await self.grant(want={"tools": ["fly"]})
        for tool in ("fly", "fly", "fly", "bash"):
            request = needing(planner, tool) | {"protocols": MCP}
            assert (await decision_of(planner.negotiate(provider, request))).agreed is None
        await bot.send(bot.negotiation(provider, {"agent": bot.name, "ttl": "soon"}))
        for _ in range(25):
            await bot.send_frame(b"unsigned\n{}")
        await self.advertise()
        with self.stack.redis() as redis:
            await self._slow_grant(redis)
            redis.execute_command("ACL SETUSER default -time")
            message = bot.negotiation(provider, needing(bot))
            after = {"capneg-after": "redis_unavailable"}
            for headers in (None, after, after):
                reply = await bot.send_frame(bot.frame(bot.again(message)), headers=headers)
                assert reply["code"] == "redis_unavailable"
            redis.execute_command("ACL SETUSER default +time")
        farewell = bot.frame(bot.message("give_up"))
        await bot.connection.publish(bot.subject("give_up"), farewell, headers=after)

    async def _slow_grant(self, redis):
        """The worker's write to Redis, which spends an allowance, is held up."""

        def is_held():
            return any(c["cmd"] == "eval" and "b" in c["flags"] for c in redis.client_list())

        redis.client_pause(20_000, all=False)
        granting = asyncio.create_task(self.grant())
        await eventually(is_held)
        await asyncio.sleep(0.26)
        redis.client_unpause()
        await granting

    async def exceed_limit(self):
        """22 searches past the one that the allowance has room for, and which warming up made."""
        for _ in range(22):
            assert (await self.search())["code"] == "rate_limited"

    async def flood(self):
        """More at once than the workers' one slot and 8 places each. Returns how many were shed."""
        bot = self.bot

        async def shed():
            frames = [bot.frame(bot.message("confirm", after=0, complete=False)) for _ in range(60)]
            replies = await asyncio.gather(*(bot.send_frame(each, "confirm") for each in frames))
            return sum(reply.get("code") == "overloaded" for reply in replies)

        return await until(shed)

    async def search(self):
        return await self.coder.send(
            self.coder.message("find", request=needing(self.coder), limit=1)
        )

    async def report(self):
        call = {"time": now(), "grant_id": None, "caller": None, "items": ["tool:bash"]}
        calls = [call] * 8 + [call | {"denied": "not_granted"}] * 9
        calls += [call | {"denied": code} for code in ("unconfirmed", "made-up", "made-up-too")]
        calls += [call | {"denied": "not_granted", "observed": True}] * 4
        message = self.coder.message("report", key=secrets.token_hex(8), calls=calls, lost=5)
        await self.coder.send(message)
        await self.coder.send(self.coder.again(message))

    async def exceed_quota(self):
        """With a report of no calls that is padded to more than its allowance."""
        (name,) = await self.stack.enrol("padder")
        async with wire_agent(self.stack.creds(name)) as padder:
            message = padder.message("report", key=secrets.token_hex(8), calls=[], lost=0)
            frame = padder.frame(json.dumps(message).encode() + b" " * 200_000)
            assert (await padder.send_frame(frame, "report"))["code"] == "rate_limited"

    async def revoke_late(self, monkeypatch):
        monkeypatch.setattr(grants, "now_millis", lambda: now() - BACKDATED)
        pushed = "capneg_revocation_lag_seconds_count", "pushed"
        before, last = self.stack.metrics(), (await self.stack.records(self.bot.name))[-1]
        async with self.stack.store() as store:
            await grants.Ledger(store).revoke([last], "operator", "late")
        await self.confirm()
        await eventually(lambda: (self.stack.metrics() - before)[pushed])

    async def fill_audit(self):
        """To 90%."""
        async with self.stack.store() as store:
            info = await store.jetstream.stream_info(DECISIONS)
            cap = int(info.state.bytes / 0.9)
            await store.jetstream.update_stream(info.config.evolve(max_bytes=cap))
        urls = self.stack.info["metrics_urls"]
        fill = ("capneg_audit_fill_ratio",)
        await eventually(lambda: any(read_metrics(url)[fill] > 0.8 for url in urls))


def expected_panels(seconds, shed):
    success, hits = {"success": share(10, 16)}, {"hits": share(11, 15)}
    outcomes = {"agreed": 8, "partial": 2, "rejected": 4, "invalid": 1, "unavailable": 1}
    return {
        "Workers up": {"up": 2},
        "Success rate": success,
        "Time-to-agreement, p99": {"p99": backdated(0.99)},
        "Throughput": {"all": count(16, seconds)},
        "Cache hit rate": hits,
        "Audit fill": {"fill": pytest.approx(0.9, abs=0.001)},
        "Success rate over time": success,
        "Negotiations by outcome": counts(outcomes, seconds),
        "Cache hit rate over time": hits,
        "Time-to-agreement": {f"p{n}": backdated(n / 100) for n in (50, 95, 99)},
        "Exchange and decision": {
            "exchange p50": backdated(0.5),
            "exchange p99": backdated(0.99),
            "decision p50": Between(0, 10),
            "decision p99": Between(0.25, 10),
        },
        "Top refusal reasons": counts(
            {
                "rejected: not_offered": 3,
                "rejected: policy_denied": 1,
                "invalid: invalid_input": 1,
                "unavailable: redis_unavailable": 1,
            }
        ),
        "Outcomes by protocol": counts(
            {
                "mcp 2025-06-18: agreed": 7,
                "other other: agreed": 1,
                "mcp 2025-06-18: partial": 2,
                "mcp none: rejected": 4,
                "none none: invalid": 1,
                "none none: unavailable": 1,
            }
        ),
        "Outcomes by peer type": counts(
            {"assistant: rejected": 4}
            | {f"none: {outcome}": n for outcome, n in outcomes.items() if outcome != "rejected"}
        ),
        "Retries": counts({"redis_unavailable": 2, "other": 1}, seconds),
        "Unavailable replies": counts(
            {"redis_unavailable": 3, "rate_limited": 23, "overloaded": shed}, seconds
        ),
        "Shed messages": counts({"guard: queue_full": shed}, seconds),
        "Breakers": {"redis": 0, "jetstream": 0},
        "Rate-limited requests": counts({"requester": 22, "provider": 0}, seconds),
        "Bad messages": counts({"unauthenticated": 25}, seconds),
        "Guard calls": counts({"allowed": 8, "denied": 12, "observed": 4, "lost": 5}, seconds),
        "Guard denials": counts(
            {
                "enforced: not_granted": 9,
                "enforced: unconfirmed": 1,
                "enforced: other": 2,
                "observed: not_granted": 4,
            }
        ),
        "Revocation lag, p99": {"pushed": backdated(0.99), "confirmed": backdated(0.99)},
        "Free disk": {"free": 400 * MIB},
        "Archiver's silence": {"age": Between(0, 60)},
        "Writes past a quota": dict.fromkeys(PURPOSES, 0) | {"lost_calls": count(1, seconds)},
    }


EXPECTED_ALERTS = {
    "CapnegNoWorkers": {},
    "CapnegWorkerDown": {},
    "CapnegWorkerClock": {},
    "CapnegBrokerFailing": {"redis_unavailable": count(3, 120)},
    "CapnegAuditFilling": {"": pytest.approx(0.9, abs=0.001)},
    "CapnegBadMessages": {"unauthenticated": count(25)},
    "CapnegLowSuccessRate": {"": share(10, 16)},
    "CapnegSlowAgreement": {"": backdated(0.99)},
    "CapnegSlowDecisions": {"": Between(0.25, 10)},
    "CapnegRevocationLag": {"pushed": backdated(0.99), "confirmed": backdated(0.99)},
    "CapnegGuardsUnconfirmed": {"": count(1)},
    "CapnegManyDenials": {"": share(12, 24)},
    "CapnegCallsLost": {"": count(5)},
    "CapnegBreakerOpen": {},
    "CapnegOverQuota": {"lost_calls": count(1)},
    "CapnegDiskLow": {"": 0.004},
    "CapnegDiskFull": {"": 400 * MIB},
    "CapnegArchiverFailing": {"": 1},
    "CapnegArchiverStopped": {},
    "CapnegRateLimited": {"requester": count(22)},
}


def shown(prometheus, panel, window, at):
    """The panel's series by their legends, as Grafana would ask for them and name them."""
    assert panel["datasource"]["uid"] == "prometheus"
    series = {}
    for target in panel["targets"]:
        expression = target["expr"].replace("$__rate_interval", window).replace("$__range", window)
        legend = target["legendFormat"].replace("{{", "{").replace("}}", "}")
        series |= {legend.format(**labels): v for labels, v in prometheus.query(expression, at)}
    return series


@pytest.fixture
async def traffic(tmp_path):
    program("prometheus")
    bounds = {"CAPNEG_CONCURRENCY": "1", "CAPNEG_BACKLOG": "1"}
    policy = {"rules": [{"name": "all", "allow": {"tools": ["*"]}, "deny": {"tools": ["bash"]}}]}
    once = {"per_second": 0.001, "burst": 1}
    policy["rules"].append({"name": "once", "match": {"requester": "coder*"}, "rate_limit": once})
    # So small a burst is never spent on credit: each negotiation writes to Redis.
    policy["rules"].append({"name": "exact", "rate_limit": {"per_second": 1000, "burst": 1000}})
    with running_stack(tmp_path, policy, env=bounds) as stack, without_archiver(stack):
        bot, coder = await stack.enrol("bot", "coder")
        (planner,) = await stack.enrol("planner", labels={"type": "assistant"})
        async with (
            stack.connect(planner, timeout=30) as requester,
            wire_agent(stack.creds(bot)) as bot_wire,
            wire_agent(stack.creds(coder)) as coder_wire,
        ):
            yield Traffic(stack, requester, bot_wire, coder_wire)


async def test_every_query_returns_what_the_traffic_implies(traffic, tmp_path, monkeypatch):
    await traffic.warm_up()
    await report_disk(traffic.stack, 50_000 * MIB)
    with scraping(traffic.stack, tmp_path) as prometheus:
        start = await prometheus.scraped()
        await prometheus.scraped()
        quiet = {name: prometheus.values(query, start) for name, query in ALERTS.items()}
        assert quiet == {name: {} for name in ALERTS}

        await traffic.negotiate()
        await traffic.exceed_limit()
        shed = await traffic.flood()
        await traffic.report()
        await traffic.exceed_quota()
        counted = time.time()
        await traffic.revoke_late(monkeypatch)
        await traffic.fill_audit()
        await report_disk(traffic.stack, 400 * MIB, error="no such bucket")

        async def has_enough_samples():
            await asyncio.sleep(0.2)
            window = f"{int((time.time() - counted) * 1000)}ms"
            return prometheus.query(f"min(sum_over_time(up[{window}])) > {SAMPLES}")

        await until(has_enough_samples)
        end = await prometheus.scraped()
        window = f"{round((end - start) * 1000)}ms"
        panels = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
        seen = {panel["title"]: shown(prometheus, panel, window, end) for panel in panels}
        assert len(seen) == len(panels)
        assert expected_panels(end - start, shed) == seen
        firing = {name: prometheus.values(query, end) for name, query in ALERTS.items()}
        # It has a sample each minute, so a test this short may or may not see a trend.
        del firing["CapnegDiskFilling"]
        assert firing == EXPECTED_ALERTS | {"CapnegShedding": {"guard": count(shed, 120)}}

        first, second = traffic.stack.info["pids"]["workers"]
        address = urlsplit(traffic.stack.info["metrics_urls"][0]).netloc

        def down():
            return [
                labels["instance"] for labels, _ in prometheus.query(ALERTS["CapnegWorkerDown"])
            ]

        with traffic.stack.redis() as redis:
            # New connections are refused, so each call fails at once.
            redis.config_set("maxclients", 1)
            redis.client_kill_filter(_type="normal", skipme=True)
            opened = ALERTS["CapnegBreakerOpen"]
            await eventually(lambda: prometheus.values(opened) == {"redis": 2})

        with frozen(first):
            await eventually(lambda: down() == [address])
            with frozen(second):
                await eventually(lambda: prometheus.query(ALERTS["CapnegNoWorkers"]))
                assert shown(prometheus, panels[0], window, None) == {"up": 0}


def test_the_rules_pass_their_unit_tests_in_which_each_one_fires():
    tests = RULES.with_name("alerts.test.yml")
    command = [program("promtool"), "test", "rules", tests]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    cases = yaml.safe_load(tests.read_text())["tests"]
    checks = [check for case in cases for check in case.get("alert_rule_test", ())]
    assert {check["alertname"] for check in checks if check["exp_alerts"]} == set(ALERTS)
