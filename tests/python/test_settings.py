"""The package reads timeouts as the library does."""

import re

import pytest

import warpline
from ranks import comms_of
from warpline import _settings

TWO_MS = [
    *(f"2000{unit}" for unit in ("us", " USEC", "\u00b5s", " \u03bcs")),
    *(f"2.{unit}" for unit in ("ms", " msec")),
    *(f" 2E-3\t{unit} " for unit in ("", "s", "sec", "secs", "second", "Seconds")),
    *(f".00003333{unit}" for unit in ("m", "min", "mins", "minute", "minutes")),
    *(f"5.556e-7{unit}" for unit in ("h", "hour", "hours")),
]


def test_every_spelling_means_what_it_does_to_the_library(monkeypatch):
    for text in TWO_MS:
        monkeypatch.setenv("WARPLINE_TIMEOUT", text)
        with comms_of(2) as (comm, _):
            with pytest.raises(warpline.TimeoutError, match=re.escape("after 0.002 s")):
                comm.recv(bytearray(1), 1)
            with pytest.raises(
                warpline.TimeoutError, match="after 2 ms"
            ):  # The library's own wait.
                warpline.Window(comm, None)


@pytest.mark.parametrize("text", ["", "OFF", "never", "inf", "0", "-0", "0.4us", "1e300"])
def test_no_deadline(monkeypatch, text):
    monkeypatch.setenv("WARPLINE_TIMEOUT", text)
    assert _settings.seconds("TIMEOUT") is None


def test_the_library_finds_the_variable_and_its_default(monkeypatch):
    monkeypatch.setenv("WARPLINE_START_TIMEOUT", "")
    assert _settings.seconds("START_TIMEOUT") == 60
    monkeypatch.delenv("WARPLINE_START_TIMEOUT")
    monkeypatch.setenv("WARPLINE_start-timeout", "2 min")
    assert _settings.seconds("START_TIMEOUT") == 120


@pytest.mark.parametrize("text", ["soon", "5 moments", "1.2.3"])
def test_a_bad_one_is_named(monkeypatch, text):
    monkeypatch.setenv("WARPLINE_TIMEOUT", text)
    for read in (warpline.init, lambda: _settings.seconds("TIMEOUT")):
        with pytest.raises(warpline.Error, match="WARPLINE_TIMEOUT"):
            read()
