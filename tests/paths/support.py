"""Names, and random trees and globs, to compare a `Reach` with the program that it stands for."""

import os
import unicodedata

ORDINARY_NAMES = [
    *("[id]", "[[...slug]]", "(group)", "{a}", "{a,b}", "{{cookiecutter.name}}", "$id.tsx"),
    *("~$draft.docx", "@types", "c#", "100%", "a%20b", "why?", "a*b", "my project", "a, b"),
    *("it\u2019s", "👩\u200d💻", "é", unicodedata.normalize("NFD", "ñ"), "HEAD", "head"),
]
NAMES = ["a", "b", "ab", ".a", "A", "a.py", "b.py", ".env", "env", "key"]
ODD_NAMES = ["é", "e\u0301", "😀", "a b", "a,b", "{a}", "[a]", "(a)", "!a", "#a", "a\n", "a ", "*"]
_ODD_PIECES = [
    *("*", "*", "**", "**", "/", "/", "?", "??", "[ab]", "[!a]", "[^b]", "[a-z]", "[+-0]", "[]a]"),
    *("{a,b}", "{a,}", "{,/}", "{a/b,key}", "{**/a,b}", "{a/**,b}", "{*,a}", "{a,{b,key}}"),
    *("{", "}", ",", "[", "]", "\\", "\\[", "\\*", "\\ ", ".", "..", "./", " ", "\t", "\xa0"),
    *("!", "#", "@(a|b)", "!(a)", "{a..c}", "{!a,b}", "[[:alpha:]]", "\ufeff", "\r", "$"),
]


def plant(root, *names, text="hush\n"):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def random_tree(draw, root, depth=3):
    """Returns its folders."""
    root.mkdir()
    folders = [root]
    for name in [*draw.sample(NAMES, 5), *draw.sample(ODD_NAMES, 2)]:
        if depth and draw.random() < 0.3:
            folders += random_tree(draw, root / name, depth - 1)
        elif draw.random() < 0.05:
            (root / name).symlink_to(".")
        else:
            (root / name).touch()
    return folders


def random_glob(draw, is_plain):
    if is_plain or draw.random() < 0.3:
        segments = [*NAMES, "*", "*", "**", "*.py", "a*", "[ab]", "*.{py,md}", "{a,key}"]
        return "/".join(draw.sample(segments, draw.choice([1, 1, 1, 2, 2, 3])))
    pieces = [*NAMES, *NAMES, *(name for name in ODD_NAMES if "\n" not in name), *_ODD_PIECES]
    return "".join(draw.choices(pieces, k=draw.randint(1, 4)))


def reached(reach, root, relative=""):
    found = set()
    for entry in os.scandir(f"{root}{relative}"):
        inner = f"{relative}/{entry.name}"
        if reach.shows(str(root), inner, entry):
            found.add(entry.path)
        if entry.is_dir(follow_symlinks=False) and reach.enters(str(root), inner):
            found |= reached(reach, root, inner)
    return found
