# SHIM
# ruff: noqa
from capneg._readers import MAX_YAML_OR_TOML_SIZE as MAX_YAML_OR_TOML_SIZE
from capneg._readers import parse as parse
from capneg._readers import parse_with_types as parse_with_types
from capneg._readers import syntax_of as syntax_of
from capneg._readers import parse_json_file as parse_json_file

__all__ = ["parse_json_file", "MAX_YAML_OR_TOML_SIZE", "parse", "parse_with_types", "syntax_of"]
