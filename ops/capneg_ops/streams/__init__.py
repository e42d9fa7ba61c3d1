# SHIM
# ruff: noqa
