"""Seeded negotiations about names with a colon: qualified forms, and tools in their own right."""

from tests.model.generate import Dice

TOOLS = ["db", "db:drop", "db:read", "db:read:all", "fs", "fs:read", "DB"]
TOOL_PATTERNS = ["*", "db:*", "d*", "*read", "*:read", "db:r*"]
FEATURES = ["prompts", "prompts:a", "prompts:b", "resources", "resources:x://{id}", "input:a"]
FEATURE_PATTERNS = ["*", "prompts:*", "resources:x:*", "pro*", "*a", "input"]


def named_scenario(seed):
    dice = Dice(seed)

    def terms():
        return [f"feature:{name}" for name in dice.some(FEATURES)]

    def constraints():
        forms = [{"conflict": terms()}, {"if": terms()[0], "needs": terms()}]
        return dice.some(forms, 0, 1)

    def names(least, most):
        return {
            "tools": dice.some(TOOLS + TOOL_PATTERNS, least, most),
            "features": dice.some(FEATURES + FEATURE_PATTERNS, least, most),
        }

    tools = dice.some(TOOLS, 3, 7)
    want = {"tools": names(2, 5)["tools"], "features": dice.some(FEATURES, 2, 5)}
    descriptor = {
        "agent": "coder",
        "tools": tools,
        "tool_digests": {tool: dice.some(["1", "2"]) for tool in tools if dice.chance(0.6)},
        "features": dice.some(FEATURES, 2, 5),
        "constraints": constraints(),
    }
    rule = {"name": "r", "allow": names(3, 7), "deny": names(0, 1), "constraints": constraints()}
    return {"agent": "planner", "want": want}, descriptor, {"rules": [rule]}
