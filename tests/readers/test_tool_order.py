"""Which differences of order leave a tool the same."""

import pytest

from capneg._readers import order_free_digest, tool_digest

TEXT, NUMBER = {"type": "string"}, {"type": "number"}


def both_ways(schema_of, values):
    return [{"name": "t", "inputSchema": schema_of(each)} for each in (values, values[::-1])]


@pytest.mark.parametrize(
    ("schema_of", "values"),
    [
        (lambda v: {"required": v}, ["a", "b"]),
        (lambda v: {"properties": {"default": {"enum": v}}}, [1, "1", None, {"a": 1}]),
        (lambda v: {"items": [{"type": v}]}, ["null", "string"]),
        (lambda v: {"$defs": {"a": {"anyOf": v}}}, [TEXT, NUMBER]),
        (lambda v: {"oneOf": [{"required": v}, {"required": ["ab"]}]}, ["a", "b"]),
        (lambda v: {"dependentRequired": {"c": v}}, ["a", "b"]),
    ],
)
def test_an_order_with_no_meaning(schema_of, values):
    first, second = both_ways(schema_of, values)
    assert order_free_digest(first) == order_free_digest(second)
    assert tool_digest(first) != tool_digest(second)
    assert order_free_digest(first) != order_free_digest(both_ways(schema_of, values[1:])[0])


@pytest.mark.parametrize(
    ("schema_of", "values"),
    [
        (lambda v: {"prefixItems": v}, [TEXT, NUMBER]),
        (lambda v: {"default": {"required": v}}, ["a", "b"]),
        (lambda v: {"enum": [v]}, ["a", "b"]),
        (lambda v: {"enum": v, "enumNames": ["keep", "delete"]}, ["a", "b"]),
        (lambda v: {"anyOf": v, "not": {"$ref": "#/anyOf/0"}}, [TEXT, NUMBER]),
    ],
)
def test_an_order_with_a_meaning(schema_of, values):
    first, second = both_ways(schema_of, values)
    assert order_free_digest(first) != order_free_digest(second)
