"""A real stack, run by `capneg up` on free loopback ports."""

import contextlib
import itertools
import json
from collections import Counter, defaultdict
from urllib.request import ProxyHandler, build_opener

import redis
from prometheus_client.parser import text_string_to_metric_families
from tenacity import retry, retry_if_exception_type, stop_after_attempt

import capneg
from capneg._readers.credentials import read_credentials
from capneg_ops.admin.enrolment import enrol
from capneg_schemas.credentials import OperatorCredentials
from capneg_workers import open_store, read_records, read_reports
from tests.support.commands import command
from tests.support.processes import CAPNEG, background, cli, is_running
from tests.support.waiting import wait_for

EVERYTHING = {
    "tools": ["*"],
    "skills": ["*"],
    "features": ["*"],
    "scope": {"read": ["/**"], "write": ["/**"]},
}
OPEN_POLICY = {"rules": [{"name": "everything", "allow": EVERYTHING}]}

_BATCH = 12
_serial = itertools.count()


def http_get(url):
    with build_opener(ProxyHandler({})).open(url, timeout=10) as response:
        return response.read().decode()


def read_metrics(url):
    """Each sample, keyed by its name and its labels' values."""
    families = text_string_to_metric_families(http_get(url))
    return Counter({(s.name, *s.labels.values()): s.value for f in families for s in f.samples})


class Stack:
    enrols_ahead = ()
    """Prefixes to enrol in batches, as opening the store costs far more than one more name."""

    def __init__(self, folder, process, log):
        self.folder = folder
        self.process = process
        self.log = log
        self._spare_names = defaultdict(list)

    @property
    def info(self):
        return json.loads((self.folder / "stack.json").read_text())

    @property
    def pids(self):
        pids = self.info["pids"]
        return [
            pids["nats"],
            pids["redis"],
            *pids["workers"],
            *filter(None, [pids.get("archiver")]),
        ]

    @property
    def operator(self):
        return read_credentials(self.folder / "operator.creds", OperatorCredentials)

    def creds(self, name):
        return self.folder / "agents" / f"{name}.creds"

    def connect(self, name, **options):
        return capneg.connect(self.creds(name), **options)

    def redis(self):
        return redis.Redis.from_url(self.info["redis_url"])

    def store(self):
        return open_store(self.operator.store, "test")

    def cli(self, *arguments, **options):
        return cli(*arguments, "--dir", self.folder, **options)

    def command(self, *arguments, **options):
        """Like `cli`, in this process."""
        return command(*arguments, "--dir", self.folder, **options)

    def restore(self, backup):
        """The manual says to stop a stack first. One that runs may make a stream anew meanwhile."""
        for attempts_left in reversed(range(5)):
            try:
                self.command("store", "restore", backup, "--replace")
                break
            except AssertionError as error:
                if not attempts_left or "a running process made" not in str(error):
                    raise

    def set_policy(self, policy):
        self.command("policy", "set", "-", input=json.dumps(policy))

    def metrics(self):
        return sum(map(read_metrics, self.info["metrics_urls"]), Counter())

    async def enrol(self, *prefixes, labels=None):
        """Returns the names, which no other test uses."""
        if len(prefixes) == 1 and prefixes[0] in self.enrols_ahead and not labels:
            spare = self._spare_names[prefixes[0]]
            spare += [] if spare else await self._enrol(prefixes * _BATCH, {})
            return [spare.pop(0)]
        return await self._enrol(prefixes, labels or {})

    async def _enrol(self, prefixes, labels):
        names = [f"{prefix}-{next(_serial)}" for prefix in prefixes]
        enrolling = enrol(self.operator, names, self.folder / "agents", labels)
        return [name async for name, _ in enrolling]

    async def records(self, requester):
        return [r for _, r in await self._read(read_records) if r.requester == requester]

    async def calls(self, provider):
        return [c for r in await self._read(read_reports) if r.agent == provider for c in r.calls]

    # On a busy machine, one of the many requests of a long read can time out.
    @retry(
        retry=retry_if_exception_type(capneg.Unavailable), stop=stop_after_attempt(3), reraise=True
    )
    async def _read(self, reader):
        async with self.store() as store:
            return [each async for each in reader(store)]


@contextlib.contextmanager
def running_stack(parent, policy=OPEN_POLICY, *flags, env=None):
    folder, log = parent / "the stack", parent / "up.log"
    (parent / "policy.json").write_text(json.dumps(policy))
    up = [CAPNEG, "up", "--dir", folder, *flags, "--policy", parent / "policy.json"]
    log.write_text("")
    with background(up, log, env) as process:
        wait_for(lambda: process.poll() is not None or "capneg is up" in log.read_text())
        assert process.poll() is None, log.read_text()
        stack = Stack(folder, process, log)
        pids = stack.pids
        yield stack
        if process.poll() is None:
            pids = stack.pids
    wait_for(lambda: not any(map(is_running, pids)))
    for written in (log, *(folder / "logs").glob("worker-*.log")):
        assert "Traceback" not in written.read_text(), written.read_text()
