"""Redis under a sentinel."""

from capneg_ops.bench.servers import addresses
from tests.deployment.servers import HOST, holds
from tests.support.waiting import wait_for


def sentinel_group(site):
    """The URL, whose first sentinel is down; the master's port; the replica; the sentinel."""
    master, replica, absent, watcher = site.ports(4)
    shared = ["requirepass p@ss", "masterauth p@ss", "repl-diskless-sync-delay 0"]
    site.redis(master, *shared)
    site.redis(replica, *shared, f"replicaof {HOST} {master}")
    follower = site.redis_client(replica, "p@ss")
    wait_for(lambda: holds(lambda: follower.info()["master_link_status"] == "up"))
    watching = [f"monitor main {HOST} {master} 1", "auth-pass main p@ss"]
    watching += ["down-after-milliseconds main 500", "failover-timeout main 3000"]
    lines = ["requirepass a+b", *(f"sentinel {line}" for line in watching)]
    site.redis(watcher, *lines, flags=["--sentinel"])
    url = f"redis+sentinel://:p%40ss@{addresses([absent, watcher])}/main?sentinel_password=a+b"
    return url, master, follower, site.redis_client(watcher, "a+b")


def port_of(client):
    return client.get_connection_kwargs()["port"]
