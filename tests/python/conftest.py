import os

import pytest

from ranks import comms_of

os.environ["WARPLINE_INTERFACE"] = "lo"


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
