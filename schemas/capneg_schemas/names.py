# SHIM
# ruff: noqa
from capneg_schemas.documents import AGENT_NAME as AGENT_NAME
from capneg_schemas.documents import is_agent_name as is_agent_name
from capneg_schemas.documents.names import check_agent_name as check_agent_name
from capneg_schemas.documents import derive_agent_name as derive_agent_name
from capneg_schemas.documents.names import check_literal as check_literal
from capneg_schemas.documents.names import check_tool as check_tool
from capneg_schemas.documents import matches as matches
from capneg_schemas.documents import NameSet as NameSet

__all__ = [
    "AGENT_NAME",
    "is_agent_name",
    "check_agent_name",
    "derive_agent_name",
    "check_literal",
    "check_tool",
    "matches",
    "NameSet",
]
