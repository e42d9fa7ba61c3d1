"""`~` and relative patterns in a request file."""

import pytest

import capneg
from capneg._gateway import read_request
from capneg._readers import locate
from capneg_schemas.encoding import plain
from capneg_schemas.scopes import is_forbidden
from tests.protect.support import saved
from tests.support.commands import command

EVERYTHING = {"agent": "files", "scope": {"read": ["/**"], "write": ["/**"]}}
REQUEST = {
    "agent": "me",
    "want": {"scope": {"read": ["./**", "~/notes/"], "write": "src/**"}},
    "forbid": ["./secrets", "*.pem", "{~/notes/diary,docs/private}"],
}


def allowed(path):
    return capneg.decide(capneg.load(path), EVERYTHING).allows


@pytest.mark.parametrize("name", ["plain", "a[1] *?", "{x,y}", "b{c", "é, d"])
@pytest.mark.parametrize("place", ["request.json", ".capneg/cursor/a.json", "config/a.json"])
def test_patterns_start_at_the_project_wherever_the_reader_is(tmp_path, home, name, place):
    (project := tmp_path / name).joinpath(".git").mkdir(parents=True)
    allows = allowed(saved(project / place, REQUEST))
    assert allows(read=f"{project}/a.py", write=f"{project}/src/a.py")
    assert allows(read=f"{home}/notes/a")
    assert allows(read=f"{project}/src/secrets")
    for path in ("secrets/key", "a.pem", "src/deep/b.pem", "docs/private/c", "../a1 xy/d", "../x"):
        assert not allows(read=f"{project}/{path}")
    assert not allows(read=f"{home}/notes/diary")
    assert not allows(write=f"{project}/a.py")


def test_every_tier_and_every_reader_agree(project, tmp_path):
    tier = {"require": {"scope": {"read": ["."]}}, "want": {"scope": {"write": ["../other/**"]}}}
    path = saved(project / "a.json", {"agent": "me", **tier, "fallback": [tier]})
    expected = {
        "require": {"scope": {"read": [str(project)]}},
        "want": {"scope": {"write": [f"{tmp_path}/other/**"]}},
    }
    assert capneg.load(path) == {"agent": "me", **expected, "fallback": [expected]}
    assert plain(read_request(path, "me")) == capneg.load(path)
    assert (
        f"{tmp_path}/other/**"
        in command("check", path, saved(project / "b.json", EVERYTHING)).stdout
    )


def test_a_linked_project_and_home_hold_under_both_names(project, tmp_path, home, monkeypatch):
    saved(project / "a.json", REQUEST)
    (link := tmp_path / "link").symlink_to(project)
    (linked_home := tmp_path / "me").symlink_to(home)
    monkeypatch.setenv("HOME", str(linked_home))
    monkeypatch.setenv("PWD", str(link))
    monkeypatch.chdir(link)
    for allows in map(allowed, ("a.json", link / "a.json")):
        for top, own in ((project, home), (link, linked_home)):
            assert allows(read=f"{top}/a") and allows(read=f"{own}/notes/a")  # noqa: PT018
            assert not allows(read=f"{top}/secrets/key")
            assert not allows(read=f"{own}/notes/diary")


@pytest.mark.parametrize("place", ["home/.capneg/a.json", "home/a.json", "elsewhere/a.json"])
def test_a_file_outside_any_project_needs_one_named(tmp_path, home, project, monkeypatch, place):
    (home / ".git").mkdir()
    monkeypatch.chdir(project)
    path = saved(tmp_path / place, REQUEST)
    with pytest.raises(capneg.InvalidInput, match=r"read\[0\].*lies in no project"):
        capneg.load(path)
    monkeypatch.setenv("CLAUDE_PROJECT_DIR", str(project))
    assert allowed(path)(read=f"{project}/a")
    assert not allowed(path)(read=f"{home}/a")


def test_a_file_from_another_repository_forbids_in_both(project, tmp_path, monkeypatch):
    monkeypatch.setenv("CLAUDE_PROJECT_DIR", str(tmp_path / "work"))
    request = {"agent": "me", "want": {"scope": {"read": "./**"}}, "forbid": "./secrets"}
    loaded = capneg.load(saved(project / "a.json", request))
    assert loaded["forbid"] == [f"{project}/secrets", f"{tmp_path}/work/secrets"]
    assert loaded["want"]["scope"]["read"] == [f"{project}/**"]


@pytest.mark.parametrize(
    "pattern",
    ["$HOME/.ssh", "${workspaceFolder}/a", "~bob/a", r"C:\a", r"a\b", "!a", "file:///a", "a/../b"],
)
def test_another_notation_is_not_taken_for_a_relative_path(project, pattern):
    with pytest.raises(capneg.InvalidInput, match=r"forbid\[1\]: bad pattern"):
        capneg.load(saved(project / "a.json", {"agent": "me", "forbid": ["./a", pattern]}))


@pytest.mark.parametrize("forbid", ["private", "private/", "**/private", "priv*", "{private,b}"])
@pytest.mark.parametrize("place", ["project/.capneg/a.json", "home/.capneg/a.json"])
def test_a_bare_forbid_holds_beneath_every_root(tmp_path, home, project, place, forbid):
    scope = {"want": {"scope": {"read": ["~/vault/**"]}}}
    later = {"want": {"scope": {"read": ["/srv/a/**", "/etc/private"]}}}
    request = {"agent": "me", **scope, "fallback": [later], "forbid": [forbid]}
    forbids = tuple(capneg.load(saved(tmp_path / place, request))["forbid"])
    for path in (f"{home}/vault/private/x", f"{home}/vault/a/private", "/srv/a/private"):
        assert is_forbidden(forbids, path)
    assert is_forbidden(forbids, "/etc/private")
    assert not is_forbidden(forbids, f"{home}/vault/public")


@pytest.mark.parametrize("forbid", ["./private", "private/**"])
def test_a_users_forbid_does_not_land_only_in_the_open_project(home, project, monkeypatch, forbid):
    monkeypatch.setenv("CLAUDE_PROJECT_DIR", str(project))
    request = {"agent": "me", "want": {"scope": {"read": "~/vault/**"}}, "forbid": forbid}
    assert not allowed(saved(home / ".capneg/a.json", request))(read=f"{home}/vault/private/x")


@pytest.mark.parametrize("scope", ["./**", "~/**", "/**"])
def test_a_project_may_lie_beneath_a_folder_that_it_forbids(home, scope):
    project = home / "my-work/secrets/app"
    request = {"agent": "me", "want": {"scope": {"read": scope}}, "forbid": "secrets"}
    allows = allowed(saved(project / ".capneg/a.json", request))
    assert allows(read=f"{project}/a.py")
    for name in ("secrets", "my/secrets", "my-work/b/secrets", "my-works/secrets", "z/secrets"):
        assert not allows(read=f"{home}/{name}/a"), name
    assert not allows(read=f"{project}/src/secrets/a")


def test_a_forbid_that_starts_at_the_root_by_mistake_is_warned_of(project, caplog):
    (project / "payroll").mkdir()
    forbids = ["/payroll", "/nothing", f"{project}/payroll"]
    request = {"agent": "me", "want": {"scope": {"read": "./**"}}, "forbid": forbids}
    assert capneg.load(saved(project / "a.json", request))["forbid"] == forbids
    (warning,) = caplog.messages
    assert f"For {project}/payroll, write 'payroll'" in warning


def test_a_client_that_starts_in_a_subfolder_finds_the_file(project, monkeypatch):
    path = saved(project / ".capneg/a.yaml", "")
    saved(project.parent / ".capneg/b.yaml", "")
    (project / "src").mkdir()
    monkeypatch.chdir(project / "src")
    assert locate(".capneg/a.yaml") == str(path)
    assert locate(".capneg/b.yaml") == ".capneg/b.yaml"
