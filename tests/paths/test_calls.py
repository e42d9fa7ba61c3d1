"""`like` and `one_of` hold for a path however a tool reads it."""

import contextlib
import json

import pytest
from msgspec.structs import replace

from capneg import Denied
from capneg._gateway.mcp.local import empty_agreement
from capneg._paths import CallPaths, check_call_with_paths
from capneg_schemas.documents import Request, convert


@pytest.mark.parametrize(
    ("name", "rule", "value", "passes"),
    [
        ("path", {"like": ["@/p/docs/*"]}, "@/p/docs/new/../a", True),
        ("path", {"like": ["@/p/docs/*"]}, "@/p/docs/", True),
        ("path", {"like": ["@/p/docs/*"]}, "@/p/docs/../top", False),
        ("path", {"like": ["@/p/docs/*"]}, ["@/p/docs/a", "@/p/docs/up/top"], False),
        ("path", {"like": ["@/p/docs/*"]}, "@/p/docs/up/../a", False),
        ("path", {"like": ["@/p/*.md"]}, "@/p/key.md", False),
        ("path", {"one_of": ["@/p/key.md"]}, "@/p/key.md", False),
        ("path", {"like": ["@/p/docs/up/*"]}, "@/p/docs/up/top", False),
        ("path", {"like": ["@/link/docs/*"]}, "@/link/docs/a", True),
        ("path", {"like": ["@/link/docs/*"]}, "@/link/docs/up/top", False),
        ("path", {"one_of": ["@/link"]}, "@/link", True),
        ("path", {"like": ["./docs/*"]}, "./docs/a", True),
        ("path", {"like": ["./*"]}, "./../a", False),
        ("path", {"like": ["docs/*"]}, "docs/up/top", False),
        ("in", {"fields": {"path": {"like": ["@/p/docs/*"]}}}, {"path": "@/p/docs/up/top"}, False),
        ("text", {"like": ["docs/*"]}, "docs/a..b", True),
        ("text", {"like": ["docs/*"]}, "docs/../top", False),
        ("text", {"like": ["docs/*"]}, "docs/%2e%2e\\top", False),
        ("text", {"like": ["../a"]}, "../a", True),
    ],
)
def test_each_reading_must_pass_or_be_confirmed(tmp_path, name, rule, value, passes):
    top = tmp_path.resolve()
    (top / "p/docs").mkdir(parents=True)
    for link, target in {"link": "p", "p/docs/up": "..", "p/key.md": "key"}.items():
        (top / link).symlink_to(target)
    statement, call = json.loads(json.dumps([{name: rule}, {name: value}]).replace("@", str(top)))
    paths = CallPaths({"path": f"{top}/link", "in.path": None}, f"{top}/link")

    def check(**terms):
        stated = convert({"agent": "a"} | terms, Request, "request")
        agreed = replace(empty_agreement("1"), arguments=stated.arguments, confirm=stated.confirm)
        return check_call_with_paths(agreed, "t", call, lambda *_: True, paths)

    assert (check(confirm=[{"tool": "t", "unless": statement}]) is None) == passes
    with contextlib.nullcontext() if passes else pytest.raises(Denied, match="it must be"):
        check(arguments={"t": statement})
