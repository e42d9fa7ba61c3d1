"""Make the changes that a finding suggests, as a person would in the files."""

import copy

DOCUMENTS = ["requester", "provider", "policy"]


def with_changes(inputs, changes):
    documents = dict(zip(DOCUMENTS, copy.deepcopy(inputs), strict=True))
    for change in changes:
        node = documents[change["who"]]
        if "rule" in change:
            node = next(rule for rule in node["rules"] if rule["name"] == change["rule"])
        *parents, key = change["path"]
        for step in parents:
            node = node[step] if isinstance(step, int) else descend(node, step)
        if change["action"] == "set":
            node[key] = change["value"]
        elif change["action"] == "add":
            node[key] = [*node.get(key, []), change["value"]]
        else:
            assert change["value"] in node[key], change
            node[key] = [value for value in node[key] if value != change["value"]]
    return list(documents.values())


def descend(node, key):
    if key == "scope" and isinstance(node.get(key), list):
        node[key] = {"read": node[key], "write": node[key]}
    return node.setdefault(key, {})
