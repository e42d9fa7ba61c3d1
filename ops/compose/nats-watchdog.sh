#!/bin/sh
# nats-watchdog.sh HEALTH_URL COMMAND...: run NATS, and exit when it stays unhealthy.
# After a failed write, as on a full disk, NATS refuses a stream's writes until it is restarted,
# and Compose restarts only a container that exits.
url=$1
shift
"$@" &
nats=$!
trap 'kill "$nats"; wait "$nats"; exit' TERM INT

# Until its first good check, NATS may be loading its streams.
failures=
while kill -0 "$nats" 2>/dev/null; do
    if wget -q -T 4 -O /dev/null "$url" 2>/dev/null; then
        failures=0
    elif [ -n "$failures" ] && [ $((failures += 1)) -ge 5 ]; then
        echo "NATS stays unhealthy and is restarted; is the disk of its data volume full?" >&2
        kill -KILL "$nats"
        break
    fi
    sleep 1 &
    wait $!
done
wait "$nats"
