import pytest

import capneg

YAML = """\
agent: coder   # a comment
version: 1.10
protocols:
  - {name: mcp, versions: [2025-06-18, 1.10]}
options: {compression: [no, none]}
limits: {page: 10}
"""
JSON = """{"agent": "coder", "version": 1.10, "options": {"compression": ["no", "none"]},
\t"protocols": [{"name": "mcp", "versions": ["2025-06-18", 1.10]}], "limits": {"page": 10}}"""
TOML = """\
agent = "coder"
version = 1.10
protocols = [{name = "mcp", versions = [2025-06-18, 1.10]}]
options.compression = ["no", "none"]
[limits]
page = 10
"""


@pytest.fixture
def load(tmp_path):
    def write_and_load(content, name="document.yaml"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return capneg.load(path)

    return write_and_load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize(("suffix", "text"), [("yaml", YAML), ("json", JSON), ("toml", TOML)])
def test_text_is_read_as_typed_in_every_syntax(load, suffix, text, named, encoding):
    """A trap of parsing: YAML reads `no` as false and `1.10` as 1.1, and lets a key repeat. capneg
    reads text as typed, and refuses the repeat."""
    content = text.replace("\n", "\r\n").encode(encoding)
    assert load(content, f"coder.{suffix}" if named else "coder") == {
        "agent": "coder",
        "version": "1.10",
        "protocols": [{"name": "mcp", "versions": ["2025-06-18", "1.10"]}],
        "options": {"compression": ["no", "none"]},
        "limits": {"page": 10},
    }


def test_a_document_that_could_be_of_either_kind_keeps_its_meaning(load):
    both = load("agent: a\nttl: 15m")
    assert capneg.decide({"agent": "b", "ttl": "1h"}, both).agreed.ttl_seconds == 900


@pytest.mark.parametrize("name", ["a.json", "a.jsonc", "a"])
def test_json_as_people_write_it(load, name):
    text = """// What it offers, "more or less"
    {"agent": "a", /* one, ] */ "tools": "b", "skills": null, "limits": {"n": "10",},
     "scope": {"read": ["/p/*", "/q/**/r,]", // the last one
    ]}}"""
    assert load(text, name) == {
        "agent": "a",
        "tools": ["b"],
        "skills": [],
        "limits": {"n": 10},
        "scope": {"read": ["/p/*", "/q/**/r,]"]},
    }


def test_anchors_and_merges(load):
    text = "x-base: &base {name: a, max_ttl: 5}\nrules: [*base, {<<: *base, name: b}]"
    assert load(text) == {"rules": [{"name": "a", "max_ttl": 5}, {"name": "b", "max_ttl": 5}]}


BOMB = "agent: a\nx-a: &a [" + "x," * 900 + "]\nx-b: &b {needs: *a}\nconstraints: [" + "*b," * 900
BOMB = BOMB.replace("x,", "'feature:x',") + "]"
FOREIGN_BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
FOREIGN_BOMB += "tools: [{name: a, inputSchema: *a40}]"
ALIAS_CHAIN = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99))
BRACES = '{"agent": "a", "scope": {"read": ["/' + "{a,b}" * 100 + '"]}}'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.yaml", "# nothing", "is empty"),
        ("a.json", "", "is empty"),
        ("a.toml", "\n", "is empty"),
        ("a.yaml", "just text", "expected a mapping"),
        ("a.yaml", "tools: [a]", "agent: is missing"),
        ("a.yaml", "agent: a\ntols: [a]", "did you mean 'tools'"),
        ("a.yaml", "agent: a\nrequier: {}", "did you mean 'require'"),
        ("a.yaml", "rule: []", "did you mean 'rules'"),
        ("a.yaml", "rules:\n- name: a\n  deny: {}\n  deny: {}", "line 4, column 3: duplicate key"),
        ("a.yaml", "agent: a\ntools: [*]", "line 2.*quote text that starts with '\\*'"),
        ("a.yaml", "agent: a\n  b: [", "line 2"),
        ("a.yaml", "agent: a\n---\nagent: b", "a second document"),
        ("a.yaml", "agent: a\nscope: {read: [!/p/secret ]}", "the tag"),
        ("a.yaml", "agent: &a [*a]", "has no anchor"),
        ("a.yaml", "agent: \x00", "not valid YAML"),
        ("a.yaml", b"agent: a\nmodel: caf\xe9", "line 2: not valid UTF-8"),
        pytest.param("a.yaml", "[" * 500, "nested more than 64", id="deep YAML"),
        pytest.param("a.yaml", BOMB, r"grows past \d+ [KM]iB", id="aliases"),
        ("a.json", '{"agent":\n}', "line 2, column 1: not valid JSON"),
        ("a.json", '{"agent": "a",\n "\\u0061gent": 1}', "line 2, column 2: duplicate key"),
        ("a.json", '{"agent": "a", "limits": {"n": NaN}}', "column 32: .*NaN is not a finite"),
        ("a.json", '{"agent": "a" /* open', "column 15: not valid JSON"),
        ("a.json", '{"agent": "a", "tools": [,]}', "column 26: not valid JSON"),
        ("a.json", '{"agent": "a"}\n{"agent": "b"}', "line 2, column 1: .*more follows"),
        ("a.json", '/* a\nb */ {"agent": "a"\n# c\n}', "line 3, .*comment on line 1"),
        ("a.toml", 'agent = "a"\nagent = "b"', "line 2: duplicate key 'agent'"),
        ("a.toml", "tools = []\n\ntools = [\n'b',\n]", "line 3: duplicate key 'tools'"),
        ("a.json", "```json\n{}\n```", "Markdown fence"),
        pytest.param("a.json", "1 " * 50_001, "more than 50,000 messages", id="many messages"),
        ("a.toml", "[limits]\n[limits]", "line 2: duplicate key 'limits'"),
        ("a.toml", "limits = {n = 1, n = 2}", "line 1: duplicate key 'n'"),
        pytest.param("a.json", "[" + "9" * 5000 + "]", "more than 400 digits", id="long number"),
        pytest.param("a.json", "[" + "0," * 2_000_001, "more than 2,000,000", id="long JSON"),
        pytest.param("a.json", "[" * 129 + "]" * 129, "column 129: nested", id="129 levels"),
        pytest.param("a.yaml", FOREIGN_BOMB, "more than 200,000", id="aliases in a tool"),
        pytest.param("a.yaml", ALIAS_CHAIN, "more than 64 levels", id="a chain of aliases"),
        pytest.param("a.json", BRACES, "more than 1024 patterns", id="braces"),
        pytest.param("a.json", "[" * 100_000, "more than 128 levels", id="deep JSON"),
        pytest.param("a.toml", "x-a" + ".b" * 20_000 + "=1", "more than 64", id="dotted TOML"),
        pytest.param("a.yaml", "[" + "a," * 200_001 + "]", "more than 200,000", id="long YAML"),
        ("a.toml", "agent = ", "not valid TOML"),
        pytest.param("a.toml", "a = " + "[" * 100_000, "nested|TOML", id="deep TOML"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(load, name, content, message):
    with pytest.raises(capneg.InvalidInput, match=f"{name}: .*({message})"):
        load(content, name)


def test_a_file_that_cannot_be_read(tmp_path):
    for path in (tmp_path / "absent.yaml", tmp_path):
        with pytest.raises(capneg.InvalidInput, match="cannot be read"):
            capneg.load(path)


def test_an_empty_object_is_a_policy_with_no_rules(tmp_path):
    (tmp_path / "policy.json").write_text("{}")
    assert capneg.load(tmp_path / "policy.json") == {}
