"""Bytes as text, and the check for repeated JSON keys."""

import json

import pytest

from capneg import InvalidInput
from capneg._readers import decode, encoding_of, read_document, unique_keys
from capneg_schemas.documents import Request

CODECS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize(
    "text", ["k", "s3cr3t!#$%&*^~|}{", "agent: a\r\nmodel: caf\xe9 \U0001f600"]
)
def test_any_text_reads_the_same_in_each_encoding(codec, text):
    assert decode(text.encode(codec), "file") == text


@pytest.mark.parametrize("codec", ["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be", "utf-32-be"])
def test_a_byte_order_mark_is_dropped(codec):
    assert decode("\ufeffa: b".encode(codec), "file") == "a: b"


@pytest.mark.parametrize(
    "data",
    [
        b"a\ncaf\xe9",
        b"\xef\xbb\xbfa\n\xe9",
        b"a\n\xed\xa0\x80",
        "a\nb".encode("utf-16")[:-1],
        "a\n\ud800b".encode("utf-16", "surrogatepass"),
    ],
)
def test_what_is_not_unicode_is_refused_with_its_line(data):
    with pytest.raises(InvalidInput, match=r"file: line 2: not valid .*; save the file as UTF-8"):
        decode(data, "file")


@pytest.mark.parametrize("codec", CODECS)
def test_the_start_of_a_stream_gives_its_codec(codec):
    text = json.dumps({"format": 1, "kind": "header", "issuer": "capneg:5be1c0de5be1c0de" * 3})
    data = text.encode(codec)
    assert data.decode(encoding_of(data[:64])).lstrip("\ufeff") == text


@pytest.mark.parametrize("text", ['{"b":1,"b":1}', '{"a":[{"b":1,"\\u0062":2}]}'])
def test_a_repeated_key_is_refused_at_any_depth_and_in_any_spelling(text):
    with pytest.raises(ValueError, match="duplicate key 'b'"):
        json.loads(text, object_pairs_hook=unique_keys)
    with pytest.raises(InvalidInput, match="duplicate key 'b'"):
        read_document(text.encode(), Request, "request")
