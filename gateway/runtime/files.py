"""Writing a file whole or not at all, for every command that writes one.

The content goes into a draft beside the file, which then takes its place in one step. So a full
disk leaves the old file or none, and a running gateway never reads half of a policy.
"""

import contextlib
import errno
import os
import secrets
import stat
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

_DESCRIPTOR_FOLDERS = (Path("/dev"), Path("/dev/fd"))
_SIGNATURES = ("security.ima", "security.evm")  # these attributes hold only for the old content


def write_whole(
    path: Path,
    chunks: Iterable[bytes],
    *,
    mode: int = 0o666,
    must_be_new: bool = False,
    must_hold: bytes | None = None,
) -> None:
    """Raises an OSError that names `path` and says why.

    A new file gets `mode`, less the umask. An existing one keeps its owner, mode, ACL and other
    extended attributes, or is left alone. A symbolic link is followed. With `must_hold`, the file
    is replaced only while it has that content.
    """
    try:
        if must_be_new:
            _create(path, chunks, mode)
        elif must_hold is None and _is_stream(path):
            with path.open("wb") as stream:
                stream.writelines(chunks)
        elif must_hold is None and not path.exists():
            target = Path(os.path.realpath(path))
            with _draft(target, chunks, mode) as draft:
                draft.replace(target)
        else:
            _replace(Path(os.path.realpath(path)), chunks, must_hold)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def _is_stream(path: Path) -> bool:
    """Whether it is a pipe or a device, or a name such as /dev/stdout, whatever that leads to."""
    return path.exists() and (path.parent in _DESCRIPTOR_FOLDERS or not path.is_file())


def _create(path: Path, chunks: Iterable[bytes], mode: int) -> None:
    with _draft(path, chunks, mode) as draft:
        path.touch(mode, exist_ok=False)  # reserves the name, even where there are no hard links
        try:
            draft.replace(path)
        except OSError:
            path.unlink()
            raise


def _replace(target: Path, chunks: Iterable[bytes], must_hold: bytes | None) -> None:
    was = target.stat()
    if not stat.S_ISREG(was.st_mode):
        raise OSError(errno.EINVAL, "it is not a regular file")
    if was.st_nlink > 1:
        cause = "it has other hard links, which would keep the old text; use symbolic links"
        raise OSError(errno.EMLINK, cause)
    with locked(target), _draft(target, chunks, 0o600) as draft:
        _copy_permissions(target, draft)
        if must_hold is not None and target.read_bytes() != must_hold:
            raise OSError(errno.EAGAIN, "it was edited meanwhile; run the command again")
        draft.replace(target)


@contextlib.contextmanager
def locked(target: Path) -> Iterator[None]:
    """Without the lock, two commands could both find the file unchanged, and one edit be lost."""
    if sys.platform == "win32":  # which cannot replace a file that is open
        yield
        return
    import fcntl

    with target.open("r+b") as file:  # fails for a read-only file, which a rename would replace
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OSError(errno.EAGAIN, "it is being edited; run the command again") from None
        yield


@contextlib.contextmanager
def _draft(target: Path, chunks: Iterable[bytes], mode: int) -> Iterator[Path]:
    draft = target.with_name(f".gateway-{secrets.token_hex(8)}.part")
    try:
        file = open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode))  # noqa: SIM115
    except PermissionError as error:
        raise OSError(error.errno, "its folder is not writable") from None
    try:
        with file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def _copy_permissions(original: Path, draft: Path) -> None:
    was, now = original.stat(), draft.stat()
    try:
        if (now.st_uid, now.st_gid) != (was.st_uid, was.st_gid):
            os.chown(draft, was.st_uid, was.st_gid)
        wanted, present = _attributes(original), _attributes(draft)
        for name in present.keys() - wanted.keys():  # such as the folder's default ACL
            os.removexattr(draft, name)
        for name, value in wanted.items() - present.items():
            os.setxattr(draft, name, value)
        draft.chmod(stat.S_IMODE(was.st_mode))
    except PermissionError as error:
        cause = "its owner and permissions cannot be kept; run the command as its owner, or as root"
        raise OSError(error.errno, cause) from None


def _attributes(path: Path) -> dict[str, bytes]:
    """Linux keeps an ACL among these. Python cannot read them on other systems."""
    try:
        names = os.listxattr(path) if sys.platform == "linux" else []
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        names = []
    return {name: os.getxattr(path, name) for name in names if name not in _SIGNATURES}
