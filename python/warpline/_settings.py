"""The timeouts that the package has to apply itself. The library gives only their text."""

import re

from warpline._core import _setting_texts

_TIME = re.compile(r"([0-9.]+(?:e[-+]?[0-9]+)?)\s*(\w*)")
_US_BY_PREFIX = {"u": 1, "\u00b5": 1, "\u03bc": 1, "ms": 1e3, "m": 60e6, "h": 3600e6, "": 1e6}
_FOREVER_US = 3650 * 24 * 3600e6


def seconds(setting: str) -> float | None:
    """None stands for no deadline. The library raises Error for a text that it does not accept."""
    match = _TIME.fullmatch(_setting_texts()[f"WARPLINE_{setting}"].lower())
    if not match:
        return None
    unit_us = next(us for prefix, us in _US_BY_PREFIX.items() if match[2].startswith(prefix))
    us = float(match[1]) * unit_us
    # The library counts whole microseconds, and takes none for no deadline.
    return int(us + 0.5) / 1e6 if 0.5 <= us < _FOREVER_US else None
