"""A path is checked in every reading, and a tree as a whole."""

import subprocess
import unicodedata

import pytest

from capneg import Denied
from capneg._gateway.reach import Reach
from capneg_schemas.decision import AgreedScope, PathSet


def reach(root, *forbidden, local=True, write="src/**"):
    forbid = tuple(f"{root}/{pattern}" for pattern in forbidden)
    sets = (PathSet(((f"{root}/{pattern}",),), forbid) for pattern in ("**", write))
    return Reach(AgreedScope(*sets), local=local)


def git(folder, *arguments):
    who = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run(["git", *who, "-C", folder, *arguments], check=True, capture_output=True)


@pytest.fixture
def root(tmp_path):
    for name in ("src/a/config", "src/main.py", "secrets/deep/key", "docs/index.md"):
        (tmp_path / "p" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "p" / name).write_text(name)
    (tmp_path / "p/src/deep").symlink_to("../secrets/deep")
    (tmp_path / "p/src/dangling").symlink_to(tmp_path / "outside")
    (tmp_path / "p/src/docs").symlink_to("../docs")
    (tmp_path / "p/src" / unicodedata.normalize("NFD", "é")).symlink_to("../secrets")
    return tmp_path / "p"


@pytest.mark.parametrize(
    ("path", "access", "cause"),
    [
        ("{}/src/../secrets/deep/key", "read", "does not cover read"),
        ("{}/SECRETS/deep/key", "read", "does not cover read"),
        ("{}/src/deep/key", "read", "symbolic link"),
        ("{}/src/deep/../other", "read", "symbolic link"),
        ("{}/src/nothing/../deep/key", "read", "symbolic link"),
        ("{}/src/é/deep/key", "read", "symbolic link"),
        ("{}/src/dangling", "write", "symbolic link"),
        ("{}/src/docs/new.md", "write", "symbolic link"),
        ("~/x", "read", "'~'"),
        ("src/main.py", "read", "relative"),
        ("", "read", "empty"),
        ("{}/src/\0", "read", "character"),
        ("{}/src/\ud800", "read", "character"),
    ],
)
def test_a_path_that_can_lead_out_of_the_scope_is_denied(root, path, access, cause):
    with pytest.raises(Denied, match=cause):
        reach(root, "secrets/**").check(path.format(root), access)


def test_links_and_relative_paths_that_stay_inside_pass(root):
    inside = reach(root, "secrets/**")
    inside.check(f"{root}/src/docs/index.md", "read")
    inside.check("src/new/file.py", "write", base=str(root))
    with pytest.raises(Denied):
        inside.check("../x", "read", base=str(root))


def test_from_afar_a_tree_needs_proof(root):
    reach(root, "secrets/**", local=False).check(f"{root}/src", "read", tree=True)
    reach(root, "secrets/**", local=False).check(f"{root}/a[1]{{b,c}}*", "read", tree=True)
    for forbidden, path in [("secrets/**", ""), ("**/.env", "/docs"), ("DOCS/x", "/docs")]:
        with pytest.raises(Denied, match="could lie in it"):
            reach(root, forbidden, local=False).check(f"{root}{path}", "read", tree=True)
    with pytest.raises(Denied, match="could lie in it"):
        reach(root, local=False, write="src/*").check(f"{root}/src/a", "write", tree=True)


def test_on_this_machine_a_tree_is_looked_at(root):
    reach(root, "**/.env").check(f"{root}/docs", "read", tree=True)
    (root / "docs/.env").touch()
    with pytest.raises(Denied, match="something in it") as denial:
        reach(root, "**/.env").check(f"{root}/docs", "read", tree=True)
    assert ".env" not in str(denial.value)


def test_links_in_a_tree_count_unless_the_tool_leaves_them_alone(root):
    reach(root, "secrets/**").check(f"{root}/src", "read", tree=True, follows_links=False)
    with pytest.raises(Denied, match="link in it"):
        reach(root, "secrets/**").check(f"{root}/src", "read", tree=True)


def test_a_move_cannot_fill_a_forbidden_place(root):
    moved = {"tree": True, "filled_from": f"{root}/src/a"}
    reach(root, "src/b/other").check(f"{root}/src/b", "write", **moved)
    with pytest.raises(Denied, match="would land"):
        reach(root, "src/b/config").check(f"{root}/src/b", "write", **moved)


def test_history_counts_after_the_file_and_its_branch_are_gone(root):
    git(root, "init")
    git(root, "add", "docs")
    git(root, "commit", "-m", "one")
    guarded = reach(root, "**/.env")
    history = {"history": True, "follows_links": False}
    guarded.check(str(root), "read", **history)
    (root / ".env").touch()
    git(root, "add", ".env")
    git(root, "commit", "-m", "two")
    git(root, "reset", "--hard", "HEAD~")
    guarded.check(str(root), "read", tree=True, follows_links=False)
    with pytest.raises(Denied, match="git history"):
        guarded.check(str(root), "read", **history)


@pytest.mark.parametrize("door", [".git", "docs", "src/a"])
def test_history_belongs_to_the_whole_repository(root, door):
    git(root, "init")
    (root / "src/a/.git").write_text(f"gitdir: {root}/.git\n")
    with pytest.raises(Denied, match="something in it"):
        reach(root, "secrets/**").check(f"{root}/{door}", "read", history=True)


def test_from_afar_a_git_folder_is_no_repository_of_its_own(root):
    with pytest.raises(Denied, match="folder above"):
        reach(root, "secrets/**", local=False).check(f"{root}/.git", "read", history=True)
