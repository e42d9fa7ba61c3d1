"""Read files: capneg's own documents, and the formats in which providers describe themselves.

Each name loads its module on first use, so that a command pays only for the formats it reads.
"""

from typing import TYPE_CHECKING

from capneg._lazy import exports

if TYPE_CHECKING:
    from capneg._readers.a2a_card import card_skills, extension_entries, members, read_card
    from capneg._readers.credentials import VARIABLE, read_credentials
    from capneg._readers.documents import (
        MAX_YAML_OR_TOML_SIZE,
        convert_file,
        load_as,
        parse,
        parse_with_types,
        read_document,
        syntax_of,
    )
    from capneg._readers.events import ServerSentEvent, is_capture, read_events
    from capneg._readers.files import MAX_FILE_SIZE, check_size, decode, encoding_of, read_text
    from capneg._readers.foreign import MAX_NAMES, Origin, camel_case, quoted, spelled
    from capneg._readers.formats import (
        find_card,
        is_mcp,
        is_plainly_ours,
        is_revision,
        likeliest_kind,
        resembles_ours,
        what_a_card_lacks,
    )
    from capneg._readers.json_text import (
        MAX_DEPTH,
        MAX_MESSAGES,
        MAX_VALUES,
        check_depth,
        parse_json_file,
        parse_json_values,
        unique_keys,
        without_comments,
        without_trailing_commas,
    )
    from capneg._readers.mcp_clients import Wrapper, expand_variables, wrapper_of
    from capneg._readers.mcp_replies import (
        HANDSHAKE_REVISIONS,
        MAX_TOOLS,
        META,
        OLDEST_REVISION,
        STATELESS_REVISION,
        ServerDescription,
        describe_error,
        features_of,
        named_tools,
        order_free_digest,
        tool_digest,
    )
    from capneg._readers.project import (
        OWN_FOLDER,
        PROJECT_VARIABLE,
        find_in_project,
        locate,
        spellings,
    )
    from capneg._readers.providers import Keys, ReadOptions, captured_messages, from_card, from_mcp
else:
    __getattr__, __dir__ = exports(
        __name__,
        {
            "capneg._readers.a2a_card": [
                "card_skills",
                "extension_entries",
                "members",
                "read_card",
            ],
            "capneg._readers.credentials": ["VARIABLE", "read_credentials"],
            "capneg._readers.documents": [
                "convert_file",
                "MAX_YAML_OR_TOML_SIZE",
                "load_as",
                "parse",
                "parse_with_types",
                "read_document",
                "syntax_of",
            ],
            "capneg._readers.events": ["ServerSentEvent", "is_capture", "read_events"],
            "capneg._readers.files": [
                "MAX_FILE_SIZE",
                "check_size",
                "decode",
                "encoding_of",
                "read_text",
            ],
            "capneg._readers.foreign": ["MAX_NAMES", "Origin", "camel_case", "quoted", "spelled"],
            "capneg._readers.formats": [
                "find_card",
                "is_mcp",
                "is_plainly_ours",
                "is_revision",
                "likeliest_kind",
                "resembles_ours",
                "what_a_card_lacks",
            ],
            "capneg._readers.json_text": [
                "without_comments",
                "without_trailing_commas",
                "MAX_DEPTH",
                "MAX_MESSAGES",
                "MAX_VALUES",
                "check_depth",
                "parse_json_file",
                "parse_json_values",
                "unique_keys",
            ],
            "capneg._readers.mcp_replies": [
                "HANDSHAKE_REVISIONS",
                "MAX_TOOLS",
                "META",
                "OLDEST_REVISION",
                "STATELESS_REVISION",
                "ServerDescription",
                "describe_error",
                "features_of",
                "named_tools",
                "order_free_digest",
                "tool_digest",
            ],
            "capneg._readers.mcp_clients": [
                "Wrapper",
                "expand_variables",
                "wrapper_of",
            ],
            "capneg._readers.project": [
                "OWN_FOLDER",
                "PROJECT_VARIABLE",
                "find_in_project",
                "locate",
                "spellings",
            ],
            "capneg._readers.providers": [
                "Keys",
                "ReadOptions",
                "captured_messages",
                "from_card",
                "from_mcp",
            ],
        },
    )

__all__ = [
    "HANDSHAKE_REVISIONS",
    "MAX_DEPTH",
    "MAX_FILE_SIZE",
    "MAX_MESSAGES",
    "MAX_NAMES",
    "MAX_TOOLS",
    "MAX_VALUES",
    "MAX_YAML_OR_TOML_SIZE",
    "META",
    "OLDEST_REVISION",
    "OWN_FOLDER",
    "PROJECT_VARIABLE",
    "STATELESS_REVISION",
    "VARIABLE",
    "Keys",
    "Origin",
    "ReadOptions",
    "ServerDescription",
    "ServerSentEvent",
    "Wrapper",
    "camel_case",
    "captured_messages",
    "card_skills",
    "check_depth",
    "check_size",
    "convert_file",
    "decode",
    "describe_error",
    "encoding_of",
    "expand_variables",
    "extension_entries",
    "features_of",
    "find_card",
    "find_in_project",
    "from_card",
    "from_mcp",
    "is_capture",
    "is_mcp",
    "is_plainly_ours",
    "is_revision",
    "likeliest_kind",
    "load_as",
    "locate",
    "members",
    "named_tools",
    "order_free_digest",
    "parse",
    "parse_json_file",
    "parse_json_values",
    "parse_with_types",
    "quoted",
    "read_card",
    "read_credentials",
    "read_document",
    "read_events",
    "read_text",
    "resembles_ours",
    "spelled",
    "spellings",
    "syntax_of",
    "tool_digest",
    "unique_keys",
    "what_a_card_lacks",
    "without_comments",
    "without_trailing_commas",
    "wrapper_of",
]
