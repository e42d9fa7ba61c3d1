"""Redis under a sentinel, and as a cluster."""

from tests.deployment.servers import HOST, addresses, holds
from tests.support.waiting import wait_for

SLOTS = [(0, 5000), (5001, 11000), (11001, 16383)]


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


def cluster(site):
    ports, buses = site.ports(3), site.ports(3)
    for port, bus in zip(ports, buses, strict=True):
        site.redis(port, "cluster-enabled yes", f"cluster-port {bus}", "requirepass secret")
    nodes = [site.redis_client(port, "secret") for port in ports]
    for node, slots in zip(nodes, SLOTS, strict=True):
        node.execute_command("CLUSTER ADDSLOTSRANGE", *slots)
        for port, bus in zip(ports, buses, strict=True):
            node.execute_command("CLUSTER MEET", HOST, port, bus)
    wait_for(lambda: all(node.cluster("INFO")["cluster_state"] == "ok" for node in nodes))
    return f"redis+cluster://:secret@{addresses([*site.ports(1), ports[0]])}", nodes


def port_of(client):
    return client.get_connection_kwargs()["port"]
