# SHIM
# ruff: noqa
from capneg_workers import NoOffer as NoOffer
from capneg_workers import ResolvedOffer as Offer
from capneg_workers import Offers as Offers

__all__ = ["NoOffer", "Offer", "Offers"]
