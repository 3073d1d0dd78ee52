"""Reads the timeouts that the package has to apply itself, from the library's variables."""

import os
import re

_TIME = re.compile(r"([0-9.]+(?:e[-+]?[0-9]+)?)\s*(\w*)")
_UNITS = (("u", 1e-6), ("\u00b5", 1e-6), ("\u03bc", 1e-6), ("ms", 1e-3), ("m", 60), ("h", 3600))


def seconds(setting: str, default: str = "off") -> float | None:
    """None stands for no deadline. Refusing a malformed value is left to the library."""
    text = os.environ.get(f"WARPLINE_{setting}", "").strip().lower() or default
    if not (match := _TIME.fullmatch(text)):
        return None
    try:
        number = float(match[1])
    except ValueError:
        return None
    return number * next((size for unit, size in _UNITS if match[2].startswith(unit)), 1) or None
