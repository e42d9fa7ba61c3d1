"""Check the paths of a call against a scope and this disk, for the gateways and the hook.

Each name loads its module on first use: the hook starts for every call, and most need no map.
"""

from typing import TYPE_CHECKING

from capneg._lazy import exports

if TYPE_CHECKING:
    from capneg._paths.arguments import (
        check_paths,
        is_brief,
        make_absolute,
        relative_paths,
        unmapped,
        unmapped_denial,
    )
    from capneg._paths.calls import CallPaths, check_call_with_paths
    from capneg._paths.checker import PathChecker, TreeDenied, absolute
    from capneg._paths.draft import draft_map
    from capneg._paths.files import Files, allows_path, file_path
    from capneg._paths.free_text import (
        Schema,
        is_named_as_path,
        may_be_path,
        schemas_of,
        with_free_text,
    )
    from capneg._paths.git_controls import check_controls, check_program
    from capneg._paths.git_listing import WHOLE, GitFailed, Listings, Pathspec, run_git
    from capneg._paths.git_repository import Repository
    from capneg._paths.git_scope import GitScope
    from capneg._paths.globs import UNKNOWN, narrowed, read_glob, widened
    from capneg._paths.guesses import guessed_entry, has_path, takes_paths, with_other_text
    from capneg._paths.instructions import Content, text_on_disk
    from capneg._paths.landing import check_guesses
    from capneg._paths.maps import (
        ASK_TOOL,
        CWD,
        TEXT,
        TEXTS,
        Argument,
        Entry,
        PathMap,
        check_fit,
        lacks_text,
        named_by,
        path_arguments,
        read_path_map,
        shipped_entries,
        shipped_map,
    )
    from capneg._paths.protected import Protected, fixed_start, with_link_targets
    from capneg._paths.registry import registered, state_folder
    from capneg._paths.search import MOST_GLOBS, Reach
else:
    __getattr__, __dir__ = exports(
        __name__,
        {
            "capneg._paths.arguments": [
                "check_paths",
                "is_brief",
                "make_absolute",
                "relative_paths",
                "unmapped",
                "unmapped_denial",
            ],
            "capneg._paths.calls": ["CallPaths", "check_call_with_paths"],
            "capneg._paths.checker": ["PathChecker", "TreeDenied", "absolute"],
            "capneg._paths.draft": ["draft_map"],
            "capneg._paths.files": ["Files", "allows_path", "file_path"],
            "capneg._paths.free_text": [
                "Schema",
                "is_named_as_path",
                "may_be_path",
                "schemas_of",
                "with_free_text",
            ],
            "capneg._paths.git_controls": ["check_controls", "check_program"],
            "capneg._paths.git_listing": ["GitFailed", "run_git", "WHOLE", "Listings", "Pathspec"],
            "capneg._paths.git_repository": ["Repository"],
            "capneg._paths.git_scope": ["GitScope"],
            "capneg._paths.globs": ["UNKNOWN", "narrowed", "read_glob", "widened"],
            "capneg._paths.guesses": [
                "guessed_entry",
                "has_path",
                "takes_paths",
                "with_other_text",
            ],
            "capneg._paths.instructions": ["Content", "text_on_disk"],
            "capneg._paths.landing": ["check_guesses"],
            "capneg._paths.maps": [
                "ASK_TOOL",
                "CWD",
                "TEXT",
                "TEXTS",
                "Argument",
                "Entry",
                "PathMap",
                "check_fit",
                "lacks_text",
                "named_by",
                "path_arguments",
                "read_path_map",
                "shipped_entries",
                "shipped_map",
            ],
            "capneg._paths.protected": ["Protected", "fixed_start", "with_link_targets"],
            "capneg._paths.registry": ["registered", "state_folder"],
            "capneg._paths.search": ["MOST_GLOBS", "Reach"],
        },
    )

__all__ = [
    "ASK_TOOL",
    "CWD",
    "MOST_GLOBS",
    "TEXT",
    "TEXTS",
    "UNKNOWN",
    "WHOLE",
    "Argument",
    "CallPaths",
    "Content",
    "Entry",
    "Files",
    "GitFailed",
    "GitScope",
    "Listings",
    "PathChecker",
    "PathMap",
    "Pathspec",
    "Protected",
    "Reach",
    "Repository",
    "Schema",
    "TreeDenied",
    "absolute",
    "allows_path",
    "check_call_with_paths",
    "check_controls",
    "check_fit",
    "check_guesses",
    "check_paths",
    "check_program",
    "draft_map",
    "file_path",
    "fixed_start",
    "guessed_entry",
    "has_path",
    "is_brief",
    "is_named_as_path",
    "lacks_text",
    "make_absolute",
    "may_be_path",
    "named_by",
    "narrowed",
    "path_arguments",
    "read_glob",
    "read_path_map",
    "registered",
    "relative_paths",
    "run_git",
    "schemas_of",
    "shipped_entries",
    "shipped_map",
    "state_folder",
    "takes_paths",
    "text_on_disk",
    "unmapped",
    "unmapped_denial",
    "widened",
    "with_free_text",
    "with_link_targets",
    "with_other_text",
]
