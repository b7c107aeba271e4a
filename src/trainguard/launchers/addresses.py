"""Tells what kind of host an address names."""

from __future__ import annotations

import re

from trainguard.model.holes import FIRST_HOST, OWN_ADDRESS, mentions

_LOOPBACK = r"(?i)localhost|127\.[\d.]+|0\.0\.0\.0|::1"


def is_loopback(address: object) -> bool:
    """Return whether an address leads every host to itself, as localhost does."""
    return isinstance(address, str) and bool(re.fullmatch(_LOOPBACK, address))


def is_own_host(address: object) -> bool:
    """Return whether an address comes from asking the first node for its own name or address."""
    return isinstance(address, str) and (FIRST_HOST in address or mentions(address, OWN_ADDRESS))
