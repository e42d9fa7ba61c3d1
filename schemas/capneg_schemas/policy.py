# SHIM
# ruff: noqa
from capneg_schemas.documents import Match as Match
from capneg_schemas.documents import Denials as Denials
from capneg_schemas.documents import SkillTools as SkillTools
from capneg_schemas.documents import RateLimit as RateLimit
from capneg_schemas.documents import Rule as Rule
from capneg_schemas.documents import Policy as Policy

__all__ = ["Match", "Denials", "SkillTools", "RateLimit", "Rule", "Policy"]
