"""Signed capability manifests, and the handshake that two agents carry out through a file.

The formats and the names are those of `agent-capability-negotiation` 0.1.0.
"""

from capneg.manifest._difference import ManifestDiff, diff_manifests
from capneg.manifest._errors import (
    BindingRefused,
    ExpiredError,
    InvalidStateTransition,
    ManifestError,
    NegotiationError,
    RequirementsError,
    SignatureError,
    VersionIncompatibleError,
)
from capneg.manifest._grammar import is_valid_path_glob, is_valid_tool_token
from capneg.manifest._handshake import Negotiation, advertise, bind, issue_query, reject, status_of
from capneg.manifest._manifest import (
    CLOCK_SKEW_SECONDS,
    DEFAULT_TTL_SECONDS,
    MANIFEST_VERSION,
    SUPPORTED_SCHEMA_VERSIONS,
    CapabilityManifest,
    create_manifest,
    manifest_from_dict,
    manifest_to_dict,
)
from capneg.manifest._record import NegotiationMessage, NegotiationState
from capneg.manifest._report import (
    DiffFinding,
    DiffReport,
    Requirement,
    build_diff_report,
    diff_report,
)
from capneg.manifest._scope import scope_covers, scope_forbids
from capneg.manifest._signing import SIG_PREFIX, canonical_json, sign_payload, verify_signature
from capneg.manifest._tokens import tokenize_manifest, untokenize_manifest
from capneg.manifest._verify import verify_manifest

__version__ = "0.1.0"
"""The release of `agent-capability-negotiation` that this stands in for."""

__all__ = [
    "CLOCK_SKEW_SECONDS",
    "DEFAULT_TTL_SECONDS",
    "MANIFEST_VERSION",
    "SIG_PREFIX",
    "SUPPORTED_SCHEMA_VERSIONS",
    "BindingRefused",
    "CapabilityManifest",
    "DiffFinding",
    "DiffReport",
    "ExpiredError",
    "InvalidStateTransition",
    "ManifestDiff",
    "ManifestError",
    "Negotiation",
    "NegotiationError",
    "NegotiationMessage",
    "NegotiationState",
    "Requirement",
    "RequirementsError",
    "SignatureError",
    "VersionIncompatibleError",
    "__version__",
    "advertise",
    "bind",
    "build_diff_report",
    "canonical_json",
    "create_manifest",
    "diff_manifests",
    "diff_report",
    "is_valid_path_glob",
    "is_valid_tool_token",
    "issue_query",
    "manifest_from_dict",
    "manifest_to_dict",
    "reject",
    "scope_covers",
    "scope_forbids",
    "sign_payload",
    "status_of",
    "tokenize_manifest",
    "untokenize_manifest",
    "verify_manifest",
    "verify_signature",
]
