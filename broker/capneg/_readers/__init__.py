"""Read documents from files: our own, and the formats in which providers describe themselves."""

from typing import TYPE_CHECKING

from capneg._lazy import exports

__all__ = ["load", "load_as", "load_provider"]

if TYPE_CHECKING:
    from capneg._readers.documents import load, load_as, load_provider
else:
    __getattr__, __dir__ = exports(__name__, {"capneg._readers.documents": __all__})
