"""What the rules that match one pair of agents say, taken together."""

from tests.model.names import covers, denies, name_matches

EVERYTHING = {
    "tools": ["*"],
    "skills": ["*"],
    "features": ["*"],
    "scope": {"read": ["/**"], "write": ["/**"]},
}


class Rules:
    def __init__(self, request, descriptor, policy):
        pair = {"requester": request["agent"], "provider": descriptor["agent"]}
        rules = [{"allow": EVERYTHING}] if policy is None else policy.get("rules", [])
        self.pinned = descriptor.get("tool_digests", {})
        self.matching = [
            rule
            for rule in rules
            if all(name_matches(name, pair[side]) for side, name in rule.get("match", {}).items())
        ]

    def stated(self, *keys):
        """Return the value at these nested keys from each rule that has one, in order."""
        values = self.matching
        for key in keys:
            values = [value[key] for value in values if key in value]
        return values

    def pooled(self, *keys):
        return [item for items in self.stated(*keys) for item in items]

    def permits(self, kind, name):
        allowed = any(covers(kind, each, name, self.pinned) for each in self.pooled("allow", kind))
        denied = any(denies(kind, each, name, self.pinned) for each in self.pooled("deny", kind))
        return allowed and not denied

    def permits_value(self, key, value):
        return not any(name_matches(each, value) for each in self.pooled("deny", "options", key))

    def denied_paths(self, access):
        return [
            pattern
            for scope in self.stated("deny", "scope")
            for pattern in (scope if isinstance(scope, list) else scope.get(access, []))
        ]
