"""The command keeps freed memory, unless the user has tuned the allocator."""

import os
import platform
import subprocess
import sys

import pytest

from cross_learning.cli import allocator

KEPT_BYTES = """
import ctypes, runpy, sys

libc = ctypes.CDLL(None)
libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p
runpy.run_path(sys.argv[1])["keep_freed_memory"]()
before = libc.sbrk(0)
libc.free(ctypes.c_void_p(libc.malloc(2**27)))
print(libc.sbrk(0) - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize(
    ("tuning", "kept"),
    [({}, True), ({"MALLOC_MMAP_MAX_": "65536"}, False), ({"GLIBC_TUNABLES": "glibc.malloc.mmap_max=65536"}, False)],
)
@pytest.mark.slow
def test_a_freed_block_stays_on_the_heap(tuning, kept):
    untuned = {name: value for name, value in os.environ.items() if not name.startswith(("MALLOC_", "GLIBC_"))}
    output = subprocess.check_output([sys.executable, "-c", KEPT_BYTES, allocator.__file__], env=untuned | tuning)
    assert (int(output) > 2**26) == kept
