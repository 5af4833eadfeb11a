"""A lock between jobs, which a killed job does not keep."""

import contextlib
import errno
import time
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, SoftFileLease

_LEASE_SECONDS = 120  # well above the time for which NFS clients cache a file's attributes


@contextlib.contextmanager
def locked(path: Path, timeout: float = -1) -> Iterator[None]:
    """Hold a lock, or raise `filelock.Timeout`. A negative `timeout` waits for ever.

    Some cluster file systems have no flock. filelock's own substitute is a marker that no other node ever removes, so
    there the holder renews a lease, and a waiter takes over one that has run out.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(FileLock(path, timeout=timeout, fallback_to_soft=False))
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            patience = timeout + _LEASE_SECONDS if timeout > 0 else timeout
            _clear_if_never_written(lease := Path(f"{path}.lease"))
            held.enter_context(SoftFileLease(lease, lease_duration=_LEASE_SECONDS, timeout=patience))
        yield


def _clear_if_never_written(lease: Path) -> None:
    """filelock waits for ever on an empty lease, which a job leaves if it is killed just after making one."""
    with contextlib.suppress(FileNotFoundError):
        if not (status := lease.stat()).st_size and time.time() - status.st_mtime > _LEASE_SECONDS:
            lease.unlink()
