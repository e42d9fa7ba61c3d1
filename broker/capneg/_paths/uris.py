# SHIM
# ruff: noqa
from capneg._paths.files import file_path as file_path
