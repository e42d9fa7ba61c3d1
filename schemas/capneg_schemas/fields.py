# SHIM
# ruff: noqa
from capneg_schemas.documents import MAX_DURATION as MAX_DURATION
from capneg_schemas.documents import ALSO as ALSO
from capneg_schemas.documents import NOT_EMPTY as NOT_EMPTY
from capneg_schemas.documents import AgentName as AgentName
from capneg_schemas.documents import ProfileName as ProfileName
from capneg_schemas.documents import Exact as Exact
from capneg_schemas.documents import Tool as Tool
from capneg_schemas.documents import ToolPattern as ToolPattern
from capneg_schemas.documents import TermText as TermText
from capneg_schemas.documents import PathPattern as PathPattern
from capneg_schemas.documents import Label as Label
from capneg_schemas.documents import Version as Version
from capneg_schemas.documents import Duration as Duration
from capneg_schemas.documents import Moment as Moment
from capneg_schemas.documents import OptionKey as OptionKey
from capneg_schemas.documents import Options as Options
from capneg_schemas.documents import Limits as Limits
from capneg_schemas.documents import Labels as Labels
from capneg_schemas.documents import agent_name as agent_name

__all__ = [
    "MAX_DURATION",
    "ALSO",
    "NOT_EMPTY",
    "AgentName",
    "ProfileName",
    "Exact",
    "Tool",
    "ToolPattern",
    "TermText",
    "PathPattern",
    "Label",
    "Version",
    "Duration",
    "Moment",
    "OptionKey",
    "Options",
    "Limits",
    "Labels",
    "agent_name",
]
