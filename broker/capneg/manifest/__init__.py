"""Signed capability manifests, and the handshake that two agents carry out through a file.

The formats and the names are those of `agent-capability-negotiation` 0.1.0.
"""

from capneg.manifest._descriptor import describe_manifest as describe_manifest
from capneg.manifest._descriptor import ignored_members as ignored_members
from capneg.manifest._descriptor import is_manifest as is_manifest
from capneg.manifest._descriptor import token_payload as token_payload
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
    verify_manifest,
)
from capneg.manifest._manifest import check_dates as check_dates
from capneg.manifest._manifest import check_signature as check_signature
from capneg.manifest._negotiation import NegotiationMessage, NegotiationState
from capneg.manifest._report import (
    DiffFinding,
    DiffReport,
    ManifestDiff,
    Requirement,
    build_diff_report,
    diff_manifests,
    diff_report,
)
from capneg.manifest._scope import negations as negations
from capneg.manifest._scope import paths_of as paths_of
from capneg.manifest._scope import scope_covers, scope_forbids
from capneg.manifest._scope import scope_warnings as scope_warnings
from capneg.manifest._signing import SIG_PREFIX, canonical_json, sign_payload, verify_signature
from capneg.manifest._tokens import tokenize_manifest, untokenize_manifest
from capneg.manifest._validation import is_valid_path_glob, is_valid_tool_token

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
