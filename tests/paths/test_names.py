"""An ordinary name can be granted and used, for a file and for the project's own folder."""

from urllib.parse import quote

import pytest

from capneg import Denied
from capneg._paths import Files, Protected, fixed_start, with_link_targets
from capneg_schemas.decision import AgreedScope, PathSet
from capneg_schemas.scopes import SetMatcher, escape
from tests.paths.support import ORDINARY_NAMES


def files_under(root, *, local=True):
    paths = PathSet(((f"{escape(str(root))}/**",),), (f"{escape(str(root))}/secrets",))
    scope = with_link_targets(AgreedScope(paths, paths))
    return Files(scope, Protected((), (), None), local=local)


@pytest.mark.parametrize("name", ORDINARY_NAMES)
def test_a_name_works_as_a_path_and_as_a_uri(tmp_path, name):
    (root := tmp_path / name).mkdir()
    (root / name).touch()
    (root / "secrets").symlink_to("vault")
    files, path = files_under(root), f"{root}/{name}"
    assert fixed_start(f"{escape(str(root))}/*.py") == str(root)
    files.checker.check(path, "write")
    files.check_unprotected(path)
    files.check_content(path, lambda: "text")
    for each in (files, files_under(root, local=False)):
        each.check_uri(f"file://{quote(path)}")
        with pytest.raises(Denied, match="is forbidden"):
            each.check_uri(f"file://{quote(str(root))}/%73ecrets/key")
    with pytest.raises(Denied, match="is forbidden"):
        files.checker.check(f"{root}/vault/key", "read")


def test_a_uri_is_checked_in_each_reading_that_could_open_a_file(tmp_path):
    (root := tmp_path / "a b").mkdir()
    files, uri = files_under(root), f"file://{quote(str(root))}"
    files.check_uri(f"{uri}/c#/why?.md")
    for rest in ("secrets#x", "secrets?x", "x#/../secrets", "x?/../secrets#y"):
        with pytest.raises(Denied):
            files.check_uri(f"{uri}/{rest}")
    (tmp_path / "a%20b").mkdir()
    (tmp_path / "a%20b/x").touch()
    with pytest.raises(Denied, match="outside"):
        files.check_uri(f"{uri}/x")
    with pytest.raises(Denied, match="outside"):
        files_under(root, local=False).check_uri(f"{uri}/a%2Fb/../../x")


def test_a_walk_sees_the_same_set_as_a_single_check():
    names = ["p", "SS", "ß", ".env", ".ENV.local", ".env.example", "a.py", "é", "E\u0301"]
    paths = [*(f"/{a}" for a in names), *(f"/p/{a}/{b}" for a in names for b in names)]
    for within in [(), (("/**",),), (("/p/**", "/é"), ("/**/*.py", "/p/*/?*", "/"))]:
        for forbidden in [(), ("/**/.env", "/p/é"), ("/**/.env.[a-df-z]*", "/p/[ß]")]:
            one, many = PathSet(within, forbidden), SetMatcher(within, forbidden)
            assert [path in many for path in paths] == [path in one for path in paths]
