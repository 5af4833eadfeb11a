"""How much memory a device has left."""

import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from pathlib import Path

import torch

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def release_unused_memory() -> None:
    """Give back what this process has finished with, such as a sweep's last run, so that it counts as free."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def free_memory(device: torch.device) -> int | None:
    """Bytes that can still be allocated, or None where the system does not say."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type != "cpu" or not hasattr(os, "sysconf"):
        return None
    limits = [
        os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        _read_number("/proc/meminfo", "MemAvailable:", 1024),
    ]
    return min(limit for limit in [*limits, *_room_in_cgroups()] if limit is not None)


def _room_in_cgroups() -> Iterator[int]:
    """A container or a SLURM job is killed at the limit of its cgroup or any above it, whatever the host has free."""
    lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    own = {controllers: path.lstrip("/") for _, controllers, path in (line.split(":", 2) for line in lines)}
    for controller, limit, used in (("", "memory.max", "anon "), ("memory", "memory.limit_in_bytes", "total_rss ")):
        group = Path(own.get(controller, ""))
        for folder in (_CGROUPS / controller / level for level in (group, *group.parents)):
            if (allowed := _read_number(folder / limit)) is not None:
                yield allowed - (_read_number(folder / "memory.stat", used) or 0)


def _read_number(path: str | Path, prefix: str = "", unit: int = 1) -> int | None:
    try:
        line = next(line for line in Path(path).read_text().splitlines() if line.startswith(prefix))
        return unit * int(line.removeprefix(prefix).split()[0])
    except (OSError, StopIteration, ValueError):
        return None
