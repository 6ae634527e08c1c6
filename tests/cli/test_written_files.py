"""A command writes a file whole or not at all, and an existing one keeps its permissions."""

import contextlib
import errno
import fcntl
import os
import resource
import stat
import struct
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from gateway.policy.editor import EditError
from gateway.policy.file import PolicyFile
from gateway.policy.keys import with_key
from gateway.runtime.files import write_whole
from gateway.settings import Settings
from tests.support.policies import policy_text

pytest_plugins = ["tests.support.command"]

POLICY = Path("site/policy.yaml")
CONFIG = Path(__file__).parent / "litellm" / "basic.yaml"
NOBODY, NO_ID = 65534, 2**32 - 1
# Linux's form of `user::rw- user:nobody:r-- group::--- mask::r-- other::---`.
ENTRIES = ((1, 6, NO_ID), (2, 4, NOBODY), (4, 0, NO_ID), (16, 4, NO_ID), (32, 0, NO_ID))
ACL = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in ENTRIES)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's ACLs")
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs to change a file's owner")


@pytest.fixture
def run(gateway_command):
    POLICY.parent.mkdir()
    POLICY.write_text(policy_text())
    return gateway_command


def permissions(path):
    found = path.stat()
    attributes = {name: os.getxattr(path, name) for name in os.listxattr(path)}
    return found.st_mode, found.st_uid, found.st_gid, attributes


def files():
    return {path.name: path.read_bytes() for path in POLICY.parent.iterdir()}


@contextlib.contextmanager
def disk_full_after(size):
    """The kernel fails a write part of the way, as a full disk does."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        with mock.patch.object(sys, "dont_write_bytecode", True):  # or it would be cut short too
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@on_linux
@pytest.mark.parametrize("acl_on", ["file", "folder"])
def test_mode_owner_and_attributes_are_unchanged(run, acl_on):
    POLICY.chmod(0o600 if acl_on == "file" else 0o640)
    os.setxattr(POLICY, "user.origin", b"ansible")
    if acl_on == "file":
        os.setxattr(POLICY, "system.posix_acl_access", ACL)
    else:  # which a new file would inherit
        os.setxattr(POLICY.parent, "system.posix_acl_default", ACL)
    if os.geteuid() == 0:
        os.chown(POLICY, NOBODY, NOBODY)
    before = permissions(POLICY)
    assert run("key", "a", "--policy", POLICY)[0] == 0
    assert "sha256:" in POLICY.read_text()
    assert permissions(POLICY) == before
    assert list(files()) == [POLICY.name]


def test_a_symbolic_link_stays_one(run):
    (link := Path("link.yaml")).symlink_to(POLICY)
    assert run("key", "a", "--policy", link)[0] == 0
    assert (link.is_symlink(), "sha256:" in POLICY.read_text()) == (True, True)


def test_hard_links_are_not_parted(run):
    POLICY.with_name("other.yaml").hardlink_to(POLICY)
    before = files()
    status, said = run("key", "a", "--policy", POLICY)
    assert (status, "hard links" in said, "gw-" in said, files()) == (1, True, False, before)


@as_root
@pytest.mark.parametrize(
    ("folder_mode", "owner", "mode", "cause"),
    [
        (0o555, NOBODY, 0o600, "its folder is not writable"),
        (0o777, NOBODY, 0o400, "Permission denied"),
        (0o777, 0, 0o666, "owner and permissions cannot be kept"),
    ],
)
def test_another_user_is_told_what_is_in_the_way(folder_mode, owner, mode, cause):
    with tempfile.TemporaryDirectory() as name:  # pytest's own folders are closed to other users
        path = Path(name, "policy.yaml")
        path.write_bytes(b"old")
        os.chown(path, owner, os.getegid())
        path.chmod(mode)
        path.parent.chmod(folder_mode)
        os.seteuid(NOBODY)
        try:
            with pytest.raises(OSError, match=cause):
                write_whole(path, [b"new"])
        finally:
            os.seteuid(0)
        assert [each.read_bytes() for each in path.parent.iterdir()] == [b"old"]


def test_a_full_disk_leaves_the_policy_as_it_was(run):
    before = files()
    with disk_full_after(100):
        status, said = run("key", "a", "--policy", POLICY)
    assert (status, "cannot be written" in said, "gw-" in said, files()) == (1, True, False, before)


def test_a_full_disk_during_init_leaves_no_file(run):
    POLICY.unlink()
    init = "init", "--from-litellm", CONFIG, "--output", POLICY
    with disk_full_after(100):
        status, said = run(*init)
    assert (status, "cannot be written" in said, "gw-" in said, files()) == (1, True, False, {})
    assert run(*init)[0] == 0


def test_init_leaves_no_policy_whose_keys_nobody_saw(run, monkeypatch):
    def fail():
        raise OSError(errno.ENOSPC, "No space left on device")

    POLICY.unlink()
    with monkeypatch.context() as patch:
        patch.setattr("sys.stdout", SimpleNamespace(write=len, flush=fail))
        status, said = run("init", "--from-litellm", CONFIG, "--output", POLICY)
    assert (status, "keys cannot be shown" in said, files()) == (1, True, {})


def test_a_file_that_appears_during_init_is_kept(run):
    before = files()
    with pytest.raises(FileExistsError):
        write_whole(POLICY, [b"new"], must_be_new=True)
    assert files() == before


def test_an_edit_made_meanwhile_is_not_lost(run):
    file = PolicyFile(POLICY, Settings())
    assert run("key", "b", "--policy", POLICY)[0] == 0
    before = files()
    with pytest.raises(EditError, match="edited meanwhile"):
        file.save(with_key(file.text, "a", "key-2", None))
    with POLICY.open() as other_command:
        fcntl.flock(other_command, fcntl.LOCK_EX)
        assert "being edited" in run("key", "a", "--policy", POLICY)[1]
    assert files() == before


def test_an_interrupted_export_keeps_the_last_one(run):
    def lines():
        yield b"half"
        raise KeyboardInterrupt

    before = files()
    with pytest.raises(KeyboardInterrupt):
        write_whole(POLICY, lines())
    assert files() == before


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_whole(pipe, [b"a", b"b"])
        assert (reader.read(), stat.S_ISFIFO(pipe.stat().st_mode)) == (b"ab", True)
