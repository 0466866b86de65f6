"""What a guest can see and use. Every secret and server here is one that the test made."""

import os
import socket
import sqlite3
import tempfile
from contextlib import closing

import pytest

from stepwire import ConfigurationError
from stepwire_temporal.sandbox.host import GuestFailed
from stepwire_temporal.sandbox.snapshot import Snapshot
from tests.e2e.cli.support import all_gone, family_of
from tests.e2e.sandbox.support import WEATHER_KEY, lend, python
from tests.support import eventually


async def test_the_environment_holds_only_what_the_policy_gives(start_shell, weather, monkeypatch):
    monkeypatch.setenv("STEPWIRE_ENCRYPTION_KEYS", "fake-encryption-key")
    shell = await start_shell("[environment]\nUNITS = 'metric'\n" + lend("WEATHER", weather.url))

    [seen] = await shell.python("show(dict(env))")
    everything = (await shell.run("cat /proc/*/environ /proc/*/cmdline"))["output"]

    assert seen.keys() - {"PWD", "SHLVL", "_"} == {
        *("HOME", "LANG", "PATH"),
        *("UNITS", "WEATHER_KEY", "WEATHER_URL"),
    }
    assert seen["WEATHER_KEY"].startswith("sk-")
    assert seen["WEATHER_KEY"] in everything
    assert "fake" not in everything + str(seen)


async def test_it_reads_code_and_listed_files_and_no_secret_beside_them(
    start_shell, project, tmp_path, monkeypatch
):
    new_key, old_key = "N" * 43 + "=", "O" * 43 + "="
    monkeypatch.setenv("STEPWIRE_ENCRYPTION_KEYS", f"{new_key},{old_key}")
    readable = {"agent.py": "", "lib/tools.py": "", "data/faq.txt": ""}
    unreadable = {
        ".env": "PASSWORD=fake",
        "notes.txt": "",
        "settings.py": f"KEY = {WEATHER_KEY!r}",
        ".stepwire/key": "fake",
        "data/new.txt": new_key,
        "data/old.txt": old_key,
        "data/.env.local": "",
        "data/prod.env": "",
        "data/relay.db-wal": "",
        "data/server.pem": "-----BEGIN PRIVATE KEY-----\nfakefakefakefake",
        "../outside.txt": "",
    }
    for name, content in (readable | unreadable).items():
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).write_text(content)
    with closing(sqlite3.connect(project / "data/ledger")) as ledger:
        ledger.execute("create table records (value)")
    (project / "data/out.txt").symlink_to(tmp_path / "outside.txt")
    (project / "data/in.txt").symlink_to(project / ".env")
    shell = await start_shell("[files]\nread = ['data/']", sources=True)
    (project / "data/later.txt").touch()

    listing = await shell.run(f"cd {tmp_path} && find . ! -type d")

    assert sorted(listing["output"].split()) == sorted(f"./project/{name}" for name in readable)


@pytest.mark.parametrize(
    ("entry", "problem"),
    [(".env", "is hidden"), ("../other", "is outside"), ("absent", "is not a file or a folder")],
)
async def test_a_listed_file_that_cannot_be_given_is_an_error(start_shell, project, entry, problem):
    (project / ".env").touch()
    with pytest.raises(ConfigurationError, match=f"files.read has '{entry}', which {problem}"):
        await start_shell(f"[files]\nread = ['{entry}']")


def test_a_copy_is_removed_with_its_owner_or_by_the_next(project, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (project / "agent.py").touch()
    (abandoned := tmp_path / "stepwire-sandbox-killed" / "code").mkdir(parents=True)

    first, second = (Snapshot(project, [], sources=True, secrets=[]) for _ in range(2))
    second.close()

    assert [path.exists() for path in (abandoned, first.folder, second.folder)] == [0, 1, 0]


async def test_only_the_scratch_folder_can_be_written_and_only_so_far(start_shell, project):
    (project / "agent.py").write_text("original")
    shell = await start_shell("[limits]\nscratch_mb = 1", sources=True)

    outcomes = await shell.python("""
        def write(path, size=1):
            with open(path, "wb") as file:
                file.write(bytes(size))
        for path in ("project/agent.py", "project/new.py", "/new", "/dev/new", "notes"):
            attempt(write, path)
        attempt(write, "large", 2 << 20)
        mounts = [line.split() for line in open("/proc/mounts")]
        show([at for _, at, _, mode, *_ in mounts if "rw" in mode[:2] and at[:4] != "/dev"])
    """)

    full = "No space left on device"
    assert outcomes == [*["Read-only file system"] * 4, "done", full, ["/tmp"]]
    assert (project / "agent.py").read_text() == "original"


async def test_it_has_no_network_and_no_privilege(start_shell, weather):
    shell = await start_shell()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(name := f"\0stepwire-test-{os.getpid()}")
        listener.listen()
        *outcomes, interfaces, status = await shell.python(f"""
            import ctypes, socket
            def memfd_create(name):  # conda-forge's Python has none in `os`
                if ctypes.CDLL(None, use_errno=True).memfd_create(name, 0) < 0:
                    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            attempt(call, {weather.url!r})
            attempt(socket.socket(socket.AF_UNIX).connect, {name!r})
            attempt(socket.socket, socket.AF_ALG, socket.SOCK_SEQPACKET)
            attempt(memfd_create, b"uncounted")
            show([name for _, name in socket.if_nameindex()])
            show(dict(line.strip().partition(":\\t")[::2] for line in open("/proc/self/status")))
        """)

    refused = "Connection refused"
    assert outcomes == [refused, refused, "Permission denied", "Function not implemented"]
    assert weather.requests == []
    assert "lo" in interfaces and not [name for name in interfaces if name.startswith("e")]
    assert (int(status["CapPrm"], 16), status["NoNewPrivs"]) == (0, "1")


async def test_a_command_past_a_limit_ends_and_its_files_stay(start_shell):
    shell = await start_shell("[limits]\nseconds = 1\noutput_mb = 1")

    slow = await shell.run("echo kept > file; echo begun; sleep 100")
    loud = await shell.run("yes")

    assert (slow["limit"], slow["output"]) == ("seconds", "begun\n")
    assert loud["limit"] == "output_mb"
    assert "bytes left out]" in loud["output"] and len(loud["output"]) < 20_100
    assert (await shell.run("sleep 100 & cat file"))["output"] == "kept\n"


async def test_memory_is_limited_for_each_process_and_for_all_together(start_shell):
    shell = await start_shell("[limits]\nmemory_mb = 100")
    assert await shell.python("attempt(bytearray, 150 << 20)") == ["MemoryError"]

    holder = python("import time; held = b'x' * (60 << 20); time.sleep(100)")
    with pytest.raises(GuestFailed, match=r"limits\.memory_mb"):
        await shell.run(f"{holder} & {holder}")


async def test_too_many_processes_end_the_guest_and_all_of_them(start_shell):
    shell = await start_shell("[limits]\nprocesses = 5")
    with shell.working():
        shell.send("for n in 1 2 3 4 5 6; do setsid sleep 100 & done; wait")
        with pytest.raises(GuestFailed, match=r"limits\.processes"):
            await shell.guest.receive()
    await shell.guest.exited  # which waits for whatever holds the guest's output


async def test_the_host_keeps_the_time_limit_when_the_guest_does_not(start_shell):
    before = family_of(os.getpid())
    shell = await start_shell("[limits]\nseconds = 0.5")
    guests = await eventually(lambda: family_of(os.getpid()) - before)
    with shell.working(grace=0), pytest.raises(GuestFailed, match=r"limits\.seconds"):
        await shell.guest.receive()
    await all_gone(guests)


async def test_where_bubblewrap_cannot_start_nothing_runs(start_shell, project, monkeypatch):
    (stand_in := project / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No namespaces' >&2; exit 1")
    stand_in.chmod(0o755)
    monkeypatch.setenv("PATH", str(project))
    with pytest.raises(GuestFailed, match="runs nothing unconfined: bwrap: No namespaces"):
        await start_shell()
