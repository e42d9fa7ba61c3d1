"""A manifest and the steps to a binding, with either implementation."""

import capneg.manifest as ours

KEY = "shared-secret"
NOW = 1_767_225_600
SCOPE = {"read": ["/p/**"], "write": ["/p/src/**"], "forbid": ["/p/secrets/**"]}


def made(api=ours, agent="coder", tools=("read_file", "bash"), **options):
    return api.create_manifest(agent, list(tools), **{"scope": SCOPE, "secret_key": KEY} | options)


def advertised(api=ours, manifest=None, subagent="coder"):
    return api.advertise(api.issue_query("planner", subagent), manifest or made(api))


def bound(api=ours, manifest=None, subagent="coder", **options):
    options = {"agreed_scope_read": ["/p/**"], "secret_key": KEY} | options
    return api.bind(advertised(api, manifest, subagent), **options)


def resigned(manifest, **changes):
    data = manifest.to_dict() | changes
    del data["signature"]
    return ours.manifest_from_dict(data | {"signature": ours.sign_payload(data, KEY)})
