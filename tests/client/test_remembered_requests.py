"""A request is checked only once, and no other is taken for it."""

import json
from collections import UserDict
from types import MappingProxyType

import pytest

import capneg
from capneg._client.inputs import own_document, own_request
from capneg_schemas.documents import Request


def test_a_request_that_was_changed_in_place_is_read_again():
    request = {"require": {"tools": ["read_file"]}}
    assert own_request(request, "a") is own_request(request, "a")
    request["require"]["tools"].append("edit")
    assert own_request(request, "a") == own_document(request, Request, "a").json
    assert own_request(MappingProxyType(request), "a") == own_request(request, "a")


def test_an_equal_value_of_another_type_or_another_author_is_still_refused():
    own_request({"agent": "a", "require": {"tools": ["x"]}, "ttl": 1}, "a")
    for ttl, name in ((True, "a"), (1, "b")):
        with pytest.raises(capneg.InvalidInput):
            own_request({"agent": "a", "require": {"tools": ["x"]}, "ttl": ttl}, name)


class Seconds(float):
    pass


def test_a_subclass_of_a_number_is_read_as_it_is():
    for seconds in (60, 90):
        request = {"require": {"tools": ["x"]}, "ttl": Seconds(seconds)}
        assert own_request(request, "a") == own_document(request, Request, "a").json


TOOLS = []


class View(UserDict):
    def __getitem__(self, key):
        return {"tools": TOOLS}


def test_a_mapping_that_shows_outside_state_is_read_each_time():
    for TOOLS[:] in (["read", "delete"], ["read"]):
        assert json.loads(own_request(View(want=None), "a"))["want"]["tools"] == TOOLS
