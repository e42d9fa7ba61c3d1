"""docs/cli.md and docs/errors.md say what the code does."""

import ast
import os
import re
import runpy
from collections import defaultdict
from functools import cache

import pytest

from capneg_schemas.error_codes import SECTIONS
from tests.support.processes import ROOT

SOURCES = [
    path
    for package in ("broker/capneg", "ops/capneg_ops", "schemas", "workers")
    for path in sorted((ROOT / package).rglob("*.py"))
    if path.name != "error_codes.py"
]
EXCEPTIONS = {"Denied", "InvalidInput", "Unavailable", "CallFailed"}
EXCEPTIONS |= {"ManifestError", "NegotiationError"}
CODE_POSITIONS = {"Failure": 2, "Failed": 1, "CircuitBreaker": 1, "_failure": 1}
"""What takes an error's code with no keyword."""
SIGNS = ("code=", "code =", "code: ", "Error):", *(f"{name}(" for name in CODE_POSITIONS))
"""A file with none of these gives no code, and is not worth parsing."""
COMPOSED = {"f'manifest_{error.code}'": ["manifest_expired", "manifest_not_yet_valid"]}
ENTRIES = [
    (code, set((entry.exceptions or section.exceptions).split()))
    for section in SECTIONS
    for entry in section.entries
    for code in entry.codes.split()
]


@pytest.mark.parametrize("columns", ["30", "300"])
def test_the_pages_are_current_in_any_terminal_and_environment(columns, monkeypatch):
    monkeypatch.setenv("COLUMNS", columns)
    if columns == "30":
        for variable in variables_in((ROOT / "docs/cli.md").read_text()):
            monkeypatch.setenv(variable, os.devnull)
    for page, text in runpy.run_path(str(ROOT / "schemas/reference_pages.py"))["pages"]().items():
        assert page.read_text() == text, "run: .venv/bin/python schemas/generate.py"


def test_every_variable_is_on_the_page():
    read = set().union(*(variables_in(path.read_text()) for path in SOURCES))
    assert read - {"CAPNEG_INPUT_"} <= variables_in((ROOT / "docs/cli.md").read_text())


def test_the_table_has_each_code_that_is_raised_once_and_no_other():
    assert sorted(code for code, _ in ENTRIES) == sorted(raised_in_source())


def test_the_table_names_each_exception_that_carries_a_code():
    raised = raised_in_source()
    assert {code: raised[code] - named for code, named in ENTRIES if raised[code] - named} == {}


def test_the_scan_finds_each_way_to_give_a_code():
    source = """
ENDED = "constant"
class Late(Unavailable):
    code = "attribute"
raise Late("m", code="keyword")
raise Denied("m", code="either" if odd else other or "or")
raise InvalidInput("m", code=ENDED)
code = "variable"
Failed("denied", "positional", "m")
Finding(code="no_error")
"""
    assert raised_in([source]) == {
        **{code: {"Unavailable"} for code in ("attribute", "keyword")},
        **{code: {"Denied"} for code in ("either", "or")},
        **{code: set() for code in ("variable", "positional")},
        "constant": {"InvalidInput"},
    }


def variables_in(text):
    return set(re.findall(r"CAPNEG_[A-Z_]+", text))


@cache
def raised_in_source():
    # The engine's own `code` variables hold the codes of findings.
    texts = ((path.parent.name, path.read_text()) for path in SOURCES)
    return raised_in(
        text
        for folder, text in texts
        if any(sign in text for sign in SIGNS)
        and (folder != "engine" or "capneg_schemas.errors" in text)
    )


def raised_in(sources):
    """Each code that the sources spell out, with the exceptions that are seen to carry it."""
    kinds = ast.Call, ast.ClassDef, ast.Assign, ast.AnnAssign
    nodes = [n for source in sources for n in ast.walk(ast.parse(source)) if isinstance(n, kinds)]
    bases = {n.name: name_of(n.bases[0]) for n in nodes if isinstance(n, ast.ClassDef) and n.bases}
    constants = {name: value for name, value in map(assignment, nodes) if name.isupper()}
    raised = defaultdict(set)
    for node in nodes:
        for carrier, value in codes_given(node):
            exception = carrier
            while exception in bases and exception not in EXCEPTIONS:
                exception = bases[exception] if bases[exception] != exception else None
            for code in texts_of(value, constants):
                raised[code] |= {exception} & EXCEPTIONS
    return dict(raised)


def codes_given(node):
    if isinstance(node, ast.Call) and (name := name_of(node.func)) != "Finding":
        yield from ((name, given.value) for given in node.keywords if given.arg == "code")
        if name in CODE_POSITIONS:
            yield from ((name, value) for value in node.args[CODE_POSITIONS[name] :][:1])
    elif isinstance(node, ast.ClassDef):
        yield from ((node.name, v) for name, v in map(assignment, node.body) if name == "code")
    elif assignment(node)[0] == "code":
        yield None, node.value


def texts_of(value, constants):
    match value:
        case ast.Constant(str(text)):
            return [text] if text else []
        case ast.Name(name):
            return texts_of(constants.get(name), constants)
        case ast.IfExp(_, first, second) | ast.BoolOp(_, [first, second]):
            return texts_of(first, constants) + texts_of(second, constants)
        case ast.JoinedStr():
            return COMPOSED[ast.unparse(value)]
    return []


def assignment(node):
    match node:
        case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
            return name, value
    return "", None


def name_of(node):
    return getattr(node, "id", None) or getattr(node, "attr", None)
