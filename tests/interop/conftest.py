import functools
import socket

import huggingface_hub.constants
import pytest

import moe_transformer as moe
from tests.cli.conftest import moe as cli  # noqa: F401
from tests.interop.stored import MODELS


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    def refuse(*arguments):
        pytest.fail("a test reached for the network")

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)


@pytest.fixture(scope="session")
def imported(tmp_path_factory):
    """From a stored model's name to its run directory, which no test may change."""

    @functools.cache
    def run_dir(name):
        moe.import_hf(MODELS / name, folder := tmp_path_factory.mktemp(name) / "run")
        return folder

    return run_dir
