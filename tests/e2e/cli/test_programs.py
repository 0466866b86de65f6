import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from stepwire.errors import ConfigurationError
from stepwire_temporal.devtools import programs
from stepwire_temporal.devtools.programs import find_program
from stepwire_temporal.devtools.servers import LOOPBACK, reserve_port


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(programs, "user_cache_path", lambda name: tmp_path)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable))  # noqa: PTH120
    return tmp_path / "programs"


def test_the_program_on_path_wins(cache):
    assert find_program("stepwire", package="unused").name == "stepwire"
    assert not cache.exists()


@pytest.mark.extended
def test_two_callers_mend_an_interrupted_install_once(cache, capfd):
    leftover = cache / "bzip2" / "bin" / "bzip2"
    leftover.parent.mkdir(parents=True)
    leftover.touch()
    with ThreadPoolExecutor() as pool:
        found = list(pool.map(lambda _: find_program("bzip2", package="bzip2"), range(2)))
    assert found == [leftover, leftover]
    assert os.access(leftover, os.X_OK)
    assert capfd.readouterr().err.count("Installing bzip2") == 1


def test_with_no_network_the_error_says_what_to_do(tmp_path, monkeypatch):
    with reserve_port() as closed:
        for name in ("HTTPS_PROXY", "https_proxy"):
            monkeypatch.setenv(name, f"http://{LOOPBACK}:{closed}")
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("RATTLER_CACHE_DIR", str(tmp_path / "empty"))
        with pytest.raises(ConfigurationError, match="put `bzip2` on PATH"):
            find_program("bzip2", package="bzip2")
