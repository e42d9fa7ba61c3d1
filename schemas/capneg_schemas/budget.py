# SHIM
# ruff: noqa
from capneg_schemas.scopes import DECISION_STEPS as DECISION_STEPS
from capneg_schemas.scopes import EXPLANATION_STEPS as EXPLANATION_STEPS
from capneg_schemas.scopes import TooComplex as TooComplex
from capneg_schemas.scopes import Budget as Budget

__all__ = ["DECISION_STEPS", "EXPLANATION_STEPS", "TooComplex", "Budget"]
