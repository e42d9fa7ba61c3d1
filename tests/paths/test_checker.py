"""A path is checked in every reading, and a tree as a whole."""

import subprocess
import unicodedata

import pytest

from capneg import Denied
from capneg._paths.checker import PathChecker
from capneg._paths.search import Listing
from capneg_schemas.decision import AgreedScope, PathSet


def checker(root, *forbidden, local=True, write="src/**"):
    forbid = tuple(f"{root}/{pattern}" for pattern in forbidden)
    sets = (PathSet(((f"{root}/{pattern}",),), forbid) for pattern in ("**", write))
    return PathChecker(AgreedScope(*sets), local=local)


def git(folder, *arguments):
    who = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    command = ["git", *who, "-C", folder, *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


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
        checker(root, "secrets/**").check(path.format(root), access)


def test_links_and_relative_paths_that_stay_inside_pass(root):
    inside = checker(root, "secrets/**")
    inside.check(f"{root}/src/docs/index.md", "read")
    inside.check("src/new/file.py", "write", base=str(root))
    with pytest.raises(Denied):
        inside.check("../x", "read", base=str(root))


def test_no_listing_is_judged_by_a_part_of_a_forbidden_name(root):
    def search(pattern, *excluded):
        listing = Listing(pattern, [*excluded], exclusions=None, anywhere=False)
        checker(root, "secrets/**").check_search(str(root), listing)

    for letter in "dz":
        for pattern, *excluded in (["%s"], ["secrets/%s*"], ["**/%s*/*"], ["**", "secrets/%s*"]):
            with pytest.raises(Denied, match="would reach"):
                search(*(each.replace("%s", letter) for each in (pattern, *excluded)))
    for pattern in ("**/test_*.py", "**/README*", "package.json", "main.py", "src/**"):
        search(pattern)
    search("**", "sec*")


def test_a_grant_that_is_left_with_no_path_blames_no_folder():
    nothing = PathSet((), ("/**",))
    with pytest.raises(Denied, match="none was asked for, or each is forbidden"):
        PathChecker(AgreedScope(nothing, nothing), local=False).check("/a/b", "read")


def test_only_a_plain_path_that_is_there_and_granted_is_brief_to_check(root):
    docs, here = f"{root}/docs", checker(root)
    (root / ".GIT").mkdir()
    assert here.is_brief(docs, "read")
    slow = [f"{docs}/missing", f"{docs}/../docs", f"{root}/.GIT", docs + "/." * 300, "/", [docs]]
    assert [path for path in slow if here.is_brief(path, "read")] == []


def test_from_afar_a_tree_needs_proof(root):
    checker(root, "secrets/**", local=False).check(f"{root}/src", "read", tree=True)
    checker(root, "secrets/**", local=False).check(f"{root}/a[1]{{b,c}}*", "read", tree=True)
    for forbidden, path in [("secrets/**", ""), ("**/.env", "/docs"), ("DOCS/x", "/docs")]:
        with pytest.raises(Denied, match="could lie in it"):
            checker(root, forbidden, local=False).check(f"{root}{path}", "read", tree=True)
    with pytest.raises(Denied, match="could lie in it"):
        checker(root, local=False, write="src/*").check(f"{root}/src/a", "write", tree=True)


def test_on_this_machine_a_tree_is_looked_at(root):
    checker(root, "**/.env").check(f"{root}/docs", "read", tree=True)
    (root / "docs/.env").touch()
    with pytest.raises(Denied, match=r"docs/\.env' in it"):
        checker(root, "**/.env").check(f"{root}/docs", "read", tree=True)


def test_a_denial_names_what_is_in_the_way_and_nothing_beneath_it(root):
    guarded, afar = checker(root, "secrets"), checker(root, "docs/x", "secrets", local=False)
    for checking, path, tree, cause in [
        (guarded, f"{root}/secrets/a/b", False, f": '{root}/secrets' is forbidden"),
        (guarded, "/elsewhere", False, f"it is outside '{root}/**'"),
        (guarded, f"{root}/src/deep/x", False, f"the symbolic link '{root}/src/deep' leads out"),
        (guarded, str(root), True, f"'{root}/secrets' in it is not granted"),
        (checker(root), f"{root}/src", True, f"'{root}/src/dangling', a link in it"),
        (afar, f"{root}/docs", True, f"the forbidden '{root}/docs/x' could lie in it"),
    ]:
        with pytest.raises(Denied) as denial:
            checking.check(path, "read", tree=tree)
        assert cause in str(denial.value)
        assert "secrets/deep" not in str(denial.value)


def test_a_denial_names_nothing_in_a_folder_that_cannot_be_read(root):
    scope = AgreedScope(PathSet(), PathSet(((f"{root}/**",),), ("/**/*.md",)))
    with pytest.raises(Denied, match="something in it"):
        PathChecker(scope, local=True).check(f"{root}/docs", "write", tree=True)


def test_links_in_a_tree_count_unless_the_tool_leaves_them_alone(root):
    checker(root, "secrets/**").check(f"{root}/src", "read", tree=True, follows_links=False)
    with pytest.raises(Denied, match="link in it"):
        checker(root, "secrets/**").check(f"{root}/src", "read", tree=True)


def test_a_move_cannot_fill_a_forbidden_place(root):
    moved = {"tree": True, "filled_from": f"{root}/src/a"}
    checker(root, "src/b/other").check(f"{root}/src/b", "write", **moved)
    with pytest.raises(Denied, match="would land"):
        checker(root, "src/b/config").check(f"{root}/src/b", "write", **moved)
    (root / "src/a/link").symlink_to("config")
    with pytest.raises(Denied, match="link would land"):
        checker(root).check(f"{root}/src/b", "write", **moved)


def test_history_counts_after_the_file_and_its_branch_are_gone(root):
    git(root, "init")
    git(root, "add", "docs")
    git(root, "commit", "-m", "one")
    guarded = checker(root, "**/.env")
    history = {"history": True, "follows_links": False}
    guarded.check(str(root), "read", **history)
    (root / ".env").touch()
    git(root, "add", ".env")
    git(root, "commit", "-m", "two")
    git(root, "reset", "--hard", "HEAD~")
    guarded = checker(root, "**/.env")  # Each call has a checker of its own.
    guarded.check(str(root), "read", tree=True, follows_links=False)
    with pytest.raises(Denied, match="git history"):
        guarded.check(str(root), "read", **history)


@pytest.mark.parametrize("door", ["docs", "src/a"])
def test_history_belongs_to_the_whole_repository(root, door):
    git(root, "init")
    (root / "src/a/.git").write_text(f"gitdir: {root}/.git\n")
    with pytest.raises(Denied, match="secrets' in it"):
        checker(root, "secrets/**").check(f"{root}/{door}", "read", history=True)


@pytest.mark.parametrize("local", [True, False])
def test_a_git_folder_is_never_written_and_is_read_as_all_its_history(root, local):
    checker(root, local=local).check(f"{root}/.git/HEAD", "read")
    checker(root, local=local).check(f"{root}/src/.gitignore", "write")
    with pytest.raises(Denied, match="folder above"):
        checker(root, "secrets/**", local=local).check(f"{root}/.git/objects/4b/b2", "read")
    for path in ("src/a/.git", "src/.GIT/config"):
        with pytest.raises(Denied, match="can run as a command"):
            checker(root, local=local).check(f"{root}/{path}", "write")


def test_a_repository_is_the_top_of_a_work_tree_that_is_all_in_the_scope(root):
    git(root, "init")
    git(root, "commit", "--allow-empty", "-m", "one")
    git(root, "init", "--bare", "src/store")
    git(root, "init", "src/both")
    git(root, "init", "--bare", "src/both")
    git(root, "worktree", "add", "src/linked")
    guarded = checker(root, "secrets/**")
    guarded.check_repository(str(root), "read")
    for folder, cause in [("a", "top"), ("store", "top"), ("both", "top"), ("linked", "outside")]:
        with pytest.raises(Denied, match=cause):
            guarded.check_repository(f"{root}/src/{folder}", "write")


def test_what_is_in_the_index_counts_when_it_is_staged_or_committed(root):
    git(root, "init")
    git(root, "add", "docs", "src/a")
    git(root, "commit", "-m", "one")
    (root / "src/a/config").unlink()
    guarded = checker(root, "src/a/**", "secrets/**", write="**")
    guarded.check_repository(str(root), "write", staging=[f"{root}/docs"])
    with pytest.raises(Denied, match="git tracks"):
        guarded.check_repository(str(root), "read", staging=[f"{root}/src"])
    git(root, "add", "secrets")
    with pytest.raises(Denied, match="is staged"):
        guarded.check_repository(str(root), "write")


def test_a_revision_must_lead_to_a_commit_since_no_other_object_has_a_path(root):
    git(root, "init")
    git(root, "add", "docs")
    git(root, "commit", "-m", "one")
    git(root, "add", "secrets")
    blob, tree = git(root, "rev-parse", ":secrets/deep/key"), git(root, "write-tree")
    git(root, "update-ref", "refs/snapshots/one", tree)
    git(root, "branch", blob[:4])
    good = ["HEAD", "HEAD:docs/index.md", git(root, "rev-parse", "--short=12", "HEAD")]
    checker(root, "secrets/**").check_repository(str(root), "read", revisions=good)
    for revision in (
        blob,
        blob[:4],
        f"x-1-g{blob[:7]}",
        "refs/snapshots/one",
        f"{tree}:secrets",
        "",
    ):
        checker(root).check_repository(str(root), "read", revisions=[revision])
        with pytest.raises(Denied, match="must name a commit"):
            checker(root, "secrets/**").check_repository(str(root), "read", revisions=[revision])
