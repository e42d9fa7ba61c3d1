"""Grep and Glob are judged by what ripgrep would reach."""

import os
import random
import re
import shutil
import subprocess

import pytest

from capneg._hook import ripgrep
from tests.hook.support import wide
from tests.paths.support import plant, random_glob, random_tree, reached

pytestmark = pytest.mark.usefixtures("verified_once")


@pytest.fixture
def search(hook, project):
    plant(project, ".env", "secrets/deep/db.json", "node_modules/a/index.js", ".venv/lib/site.py")
    (project / ".venv/python").symlink_to(shutil.which("sh"))
    (project / "src/door").symlink_to("../secrets")
    (project / ".gitignore").write_text("secrets/\n.env\nnode_modules\n.venv\n!.env.example\n")
    flags = wide(project, forbid=[f"{project}/secrets", "/**/.env", "/**/.env.[a-df-z]*"])
    return lambda tool, pattern="x", **more: hook(flags, tool, {"pattern": pattern, **more})


def test_ordinary_searches_pass_from_the_root(search, project):
    for more in [
        *({}, {"path": str(project)}, {"path": "src"}, {"type": "json"}, {"glob": "*.py"}),
        *({"glob": "*.{ts,json}"}, {"glob": "**/*.py,*.md !*_test.py"}, {"glob": "./src/**"}),
    ]:
        assert search("Grep", **more) == "", more
    for pattern in [
        *("**/*.py", "*.{js,md}", "src/**/*", "./src/*", "**/package.json", "**/*util*"),
        *(f"{project}/**/*.py", f"{project}/README.md", "src/app/\\[id\\]/*.tsx", "**/test_*.py"),
        *("**/README*", "**/Dockerfile*", "**/*test*", "**/*config*", "**/*.{ts,tsx}", "**/.env*"),
    ]:
        assert search("Glob", pattern) == "", pattern


def test_a_search_that_reaches_a_forbidden_file_is_told_the_topmost_one(search, project):
    for tool, more, obstacle in [
        ("Grep", {"glob": ".env"}, ".env"),
        ("Grep", {"glob": "*.py\u00a0.en?"}, ".env"),
        ("Grep", {"glob": "secrets,key"}, "secrets"),
        ("Grep", {"glob": "!secrets {secrets,key}"}, "secrets"),
        ("Grep", {"glob": ".git index"}, ".git"),
        ("Glob", {"pattern": "**/*.json"}, "secrets"),
        ("Glob", {"pattern": "sec*[!x]key"}, "secrets"),
        ("Glob", {"pattern": f"{project}/key"}, "secrets"),
        ("Glob", {"pattern": "!.env"}, "secrets"),
        ("Glob", {"pattern": "#comment"}, "secrets"),
    ]:
        reason = search(tool, **more)
        assert f"would reach '{project}/{obstacle}'" in reason, more
        assert "deep" not in reason


def test_no_verdict_spells_out_a_name_in_a_forbidden_folder(search, project):
    for tool, argument, form in [
        *(
            ("Glob", "pattern", f"**/secrets/{rest}")
            for rest in ("%s*", "[%s]??", "%s*/*", "**/%s*.json")
        ),
        *(("Glob", "pattern", form) for form in ("**/*%s*", "**/{%s*,a}")),
        *(("Grep", "glob", form) for form in ("secrets,%s*", "secrets,deep,*.json,!%s*")),
    ]:
        verdicts = {search(tool, **{argument: form % letter}) for letter in "kdz"}
        assert ["secrets'" in each for each in verdicts] == [True], form
    for rules in ("secrets/*\n!secrets/%s*", "secrets/key\nsecrets/%s*"):
        for letter in "dz":
            (project / ".gitignore").write_text(f".env\n{rules % letter}\n")
            assert "secrets'" in search("Grep"), rules
    (project / ".gitignore").write_text(".env\nsec*\n")
    assert search("Grep") == search("Grep", glob="*util*,!.e*") == ""


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (".gitignore", b".env\n"),
        (".gitignore", b".env\nsecrets/\n!s*\n"),
        (".gitignore", b".env\nsecrets/\n!{secrets,x}\n"),
        (".gitignore", b".env\nsecrets/*\n!key\xc2\xa0\n"),
        (".gitignore", b"\xef\xbb\xbfsecrets\n.env\n"),
        (".gitignore", b".env\n{secrets,{a,b}}\n"),
        (".gitignore", b".env\n\xff\nsecrets\n"),
        pytest.param(".gitignore", b".env\nsecrets\n" + b"?" * 200_000, id="too large"),
        (".ignore", b"!secrets\n"),
        (".rgignore", b"!.env\n"),
        ("../.ignore", b"!secrets\n"),
    ],
)
def test_an_ignore_file_that_lets_the_secrets_back_in_is_seen(search, project, name, text):
    (project / name).write_bytes(text)
    assert "would reach" in search("Grep")


def test_gits_ignore_files_count_only_in_their_own_repository(search, project):
    plant(project, "docs/sub/.env")
    assert search("Grep") == ""
    (project / "docs/sub/.git").mkdir()
    assert "docs/sub/.env" in search("Grep")
    shutil.rmtree(project / "docs/sub")
    shutil.rmtree(project / ".git")
    assert "would reach" in search("Grep")
    assert search("Grep", type="py") == ""


def test_the_users_and_the_repositorys_own_ignore_files_count(search, project, home):
    (project / ".gitignore").unlink()
    plant(project, ".git/info/exclude", text="/secrets\n")
    assert ".env" in search("Grep")
    plant(home, ".gitconfig", text="[core]\n\texcludesFile = ~/ignored\n")
    plant(home, "ignored", text=".env\n")
    assert search("Grep") == ""


def test_a_rule_from_above_the_root_counts_only_where_ripgrep_14_reads_it_rightly(search, project):
    plant(project, "src/lib/.env")
    assert search("Grep", path="src") == ""
    assert "end `glob` with '!.env'" in search("Grep", path="src/lib")
    assert search("Grep", path="src/lib", glob="!.env") == ""
    (project / ".gitignore").write_text("/src/lib/.env\n")
    assert "would reach" in search("Grep", path="src")


def test_glob_obeys_ignore_files_if_the_user_has_told_it_to(search, monkeypatch):
    monkeypatch.setenv("CLAUDE_CODE_GLOB_NO_IGNORE", "false")
    assert search("Glob", "**/*.json") == ""
    assert "would reach" in search("Glob", "*")


@pytest.mark.environment
def test_a_large_folder_of_packages_is_no_obstacle(search, project):
    for package in range(1200):
        (folder := project / f"node_modules/package-{package}/lib").mkdir(parents=True)
        for name in range(100):
            (folder / f"{package % 300}-{name}.js").touch()
    assert search("Grep") == search("Glob", "**/*.js") == ""
    plant(project, "node_modules/package-7/lib/.env")
    assert "package-7/lib/.env" in search("Grep", glob=".e*v", path="node_modules")


@pytest.fixture
def rg():
    if not (program := shutil.which("rg")):
        assert os.environ.get("CI") != "true", "ripgrep is not installed"
        pytest.skip("it needs ripgrep")

    def running(cwd, *arguments):
        command = [program, "--no-config", *arguments]
        done = subprocess.run(command, cwd=cwd, capture_output=True, check=False)
        return os.fsdecode(done.stdout)

    return running


@pytest.mark.environment
@pytest.mark.parametrize("is_plain", [True, False])
def test_ripgrep_reaches_no_more_than_is_checked(rg, tmp_path, is_plain):
    """With plain rules, from the top of the repository, it reaches no less either."""
    for seed in range(2000 if os.environ.get("FULL_SWEEP") else 100):
        draw, top = random.Random(seed), tmp_path / str(seed)
        folders = random_tree(draw, top)
        (top / ".git/info").mkdir(parents=True)
        if not is_plain:
            (draw.choice(folders) / draw.choice([".git", ".jj", "x"])).mkdir(exist_ok=True)

        def rule(draw=draw):
            ends = (
                draw.choice(["", "", "!"]),
                draw.choice(["", "", "/"]),
                draw.choice(["", "", "/"]),
            )
            return f"{ends[0]}{ends[1]}{random_glob(draw, is_plain)}{ends[2]}"

        names = [".gitignore", ".gitignore", ".ignore", ".rgignore"]
        for file in [
            *(top / name for name in (".gitignore", ".git/info/exclude")),
            *(draw.choice(folders) / draw.choice(names) for _ in range(3)),
        ]:
            file.write_text("\n".join(rule() for _ in range(draw.randrange(5))))
        for _ in range(4):
            root = top if is_plain else draw.choice([top, *folders])
            globs = ["!.git", *(rule() for _ in range(draw.choice([0, 0, 1, 2])))]
            obeys = draw.random() < 0.8
            reach = ripgrep.Ripgrep(globs, str(top), obeys_ignores=obeys)
            expected = reached(reach, root)
            assert expected <= reached(reach.coarse(), root), (seed, root, globs)
            flags = ["--files", "--null", "--hidden", *(f"--glob={each}" for each in globs)]
            flags += [] if obeys else ["--no-ignore"]
            for cwd, target in ((root, "."), (top, root)):
                listed = rg(cwd, *flags, target).split("\0")[:-1]
                found = {str(cwd / each) for each in listed}
                assert found <= expected, (seed, root, flags, target)
                assert not is_plain or all("\n" in each for each in expected - found), (
                    seed,
                    flags,
                    target,
                )
        shutil.rmtree(top)


@pytest.mark.environment
def test_a_type_takes_in_all_that_ripgreps_does(rg, tmp_path):
    types = dict(line.split(": ") for line in rg(tmp_path, "--type-list").splitlines())
    for kind in types.keys() & ripgrep._TYPES.keys():
        globs = types[kind].replace("*", "a").split(", ")
        parts = (re.fullmatch(r"([^[]*)(?:\[(.*)])?(.*)", glob).groups("") for glob in globs)
        names = (start + each + end for start, letters, end in parts for each in letters or [""])
        plant(root := tmp_path / kind, *names)
        assert reached(ripgrep.Grep("", kind, None), root) == set(map(str, root.iterdir())), kind
