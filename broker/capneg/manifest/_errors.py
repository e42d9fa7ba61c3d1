"""What goes wrong with manifests and handshakes. Each is a `capneg.Error` with a stable code."""

from capneg_schemas.errors import Error


class ManifestError(Error, ValueError):
    """A manifest or a token cannot be used."""

    code = "invalid_manifest"


class SignatureError(ManifestError):
    """The signature is not the one that this key gives."""

    code = "bad_signature"


class ExpiredError(ManifestError):
    """The manifest's time is over or, with the code `not_yet_valid`, has not begun."""

    code = "expired"


class VersionIncompatibleError(ManifestError):
    """The manifest is in a version of the format that is not known here."""

    code = "unsupported_version"


class NegotiationError(Error, RuntimeError):
    """A negotiation cannot be read, or a step of it cannot be taken."""

    code = "invalid_negotiation"


class InvalidStateTransition(NegotiationError):
    """The step does not follow from the negotiation's state."""

    code = "invalid_transition"


class RequirementsError(NegotiationError):
    """A requirement is malformed."""

    code = "invalid_requirements"


class BindingRefused(NegotiationError):
    """The binding would not hold. The code is the verdict that its status would have had."""


def specific_code(error: Error) -> str | None:
    """The code to keep when an error is passed on as another kind."""
    return None if error.code == ManifestError.code else error.code
