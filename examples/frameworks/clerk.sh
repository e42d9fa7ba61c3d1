#!/bin/sh
# The last step, with curl alone: ask billing how much it has paid back.
# The argument is the URL that `capneg sidecar` printed, run as an agent named clerk.
set -eu

post() { curl -sS --fail-with-body --noproxy '*' -H 'content-type: application/json' -d "$3" "${1%/}/v1/$2"; }
grant=$(post "$1" negotiate '{"provider": "billing", "request": {"require": {"tools": ["refunded"]}}}')
id=$(printf %s "$grant" | sed 's/^{"id":"\([^"]*\)".*/\1/')
post "$1" call '{"grant": "'"$id"'", "tool": "refunded", "arguments": {"order": "A-1"}}'
echo
