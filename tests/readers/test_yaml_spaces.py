"""A tab or a non-breaking space gives the clean file's document, or an error that names it."""

import re

import pytest
import yaml

from capneg._readers import parse, parse_with_types, yaml_events
from capneg_schemas.errors import InvalidInput
from tests.support.commands import command

CLEAN = """\
---\x20
agent: plänner😀 #note
tools: [read_file, "search", {name: bash} ]
scope: &shared
  read:
    - /project/**\x20
    - '/docs/**'\x20
\x20
  #secrets
  forbid:
  - &key  /project/.env
  - path : /a
    mode: !!str read
also: *shared\x20
note: |\x20
 first
 second
folded: >
 text
"""
SPACES = [found.start() for found in re.finditer(" ", CLEAN)]
NAMES = {
    "\t": "a tab",
    "\xa0": "a non-breaking space (U+00A0)",
    "\u202f": "a non-breaking space (U+202F)",
    "\u3000": "a Unicode space (U+3000)",
}


@pytest.fixture(params=[parse, lambda *given: parse_with_types(*given)[0]], ids=["own", "foreign"])
def read(request):
    return lambda text: request.param(text, "file.yaml")


@pytest.mark.parametrize("loader", ["CBaseLoader", "BaseLoader"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize("space", NAMES)
def test_no_space_can_be_swapped_unnoticed(read, space, ending, loader, monkeypatch):
    monkeypatch.setattr(yaml_events, "_LOADER", getattr(yaml, loader))
    clean = read(CLEAN)
    for index in SPACES:
        text = (CLEAN[:index] + space + CLEAN[index + 1 :]).replace("\n", ending)
        try:
            outcome = read(text)
        except InvalidInput as error:
            outcome = error.problem
        line = CLEAN.count("\n", 0, index) + 1
        named = rf"line {line}, column \d+: .*{re.escape(NAMES[space])}"
        assert outcome == clean or re.match(named, str(outcome)), (text, outcome)


@pytest.mark.parametrize(
    ("text", "place"),
    [
        (CLEAN.replace(" ", "\xa0"), r"line \d+"),
        ("deny:\n\xa0\xa0tools: bash\n", "line 2, column 1"),
        ("forbid:\n  - /a\n  -\xa0/b\n", "line 3, column 4"),
        ("\ufeffagent:\xa0a", "line 1, column 7"),
        ("note: see:\xa0this\n", "line 1, column 11"),
        ("note: |\n \xa0first\n  second\n", "line 2, column 2"),
        ("a: 1\nb: 2\xa0", "line 2, column 5"),
    ],
)
def test_a_pasted_space_is_named_with_its_place(read, text, place):
    with pytest.raises(InvalidInput, match=f"file.yaml: {place}.*non-breaking space"):
        read(text)


def test_within_text_it_stays_text(read):
    text = "a: 10\xa0km # or\xa0so\nb: '\xa0x:\xa0y\t'\nc: |\n  10\u202fAM\tsharp\n"
    assert read(text) == {"a": "10\xa0km", "b": "\xa0x:\xa0y\t", "c": "10\u202fAM\tsharp\n"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [("a: 10\xa0km\na: b", "line 2, column 1: duplicate key"), ("a: ['\t\xa0', }", "flow node")],
)
def test_an_innocent_one_is_not_blamed(read, text, cause):
    with pytest.raises(InvalidInput, match=cause):
        read(text)


def test_a_command_names_the_file_and_the_cause(tmp_path):
    (policy := tmp_path / "policy.yaml").write_text("rules:\n\t- name: a\n")
    said = command("policy", "check", policy, code=2).stderr
    assert "policy.yaml: line 2, column 1: YAML does not allow a tab here; use spaces" in said
