import faulthandler
import os

import pytest

from ranks import LIMIT_SECONDS, comms_of

os.environ["WARPLINE_INTERFACE"] = "lo"


@pytest.fixture(autouse=True)
def deadline():
    faulthandler.dump_traceback_later(2 * LIMIT_SECONDS, exit=True, file=2)
    yield
    faulthandler.cancel_dump_traceback_later()


@pytest.fixture(params=["shm", "tcp"])
def transport(request, monkeypatch):
    monkeypatch.setenv("WARPLINE_TRANSPORT", request.param)
    return request.param


@pytest.fixture
def alone():
    with comms_of(1) as (comm,):
        yield comm


@pytest.fixture
def pair():
    with comms_of(2) as comms:
        yield comms


@pytest.fixture
def trio():
    with comms_of(3) as comms:
        yield comms
