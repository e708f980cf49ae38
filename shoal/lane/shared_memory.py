"""Memory that a trainer hands to the shards on its host, by a descriptor.

It is sealed, since memory that could shrink under a kernel would kill the shard with SIGBUS.
"""

import ctypes
import fcntl
import mmap
import os
import sys

# Linux's own numbers: a Python that was built for old systems, as conda's is, lacks their names.
_CLOSE_ON_EXEC, _ALLOW_SEALING = 1, 2
_ADD_SEALS, _GET_SEALS, _SEAL_SHRINK = 1033, 1034, 2
_MAP_FIXED = 0x10


def create(size: int) -> int | None:
    """None where the system has no such memory, or a sandbox forbids it."""
    make = getattr(ctypes.CDLL(None), "memfd_create", None) if sys.platform == "linux" else None
    if not make or (descriptor := int(make(b"shoal-lane", _CLOSE_ON_EXEC | _ALLOW_SEALING))) < 0:
        return None
    os.ftruncate(descriptor, size)
    fcntl.fcntl(descriptor, _ADD_SEALS, _SEAL_SHRINK)
    return descriptor


def is_sealed(descriptor: int) -> bool:
    return bool(fcntl.fcntl(descriptor, _GET_SEALS) & _SEAL_SHRINK)


def view(descriptor: int, size: int) -> memoryview:
    return memoryview(mmap.mmap(descriptor, size))


def make_private(memory: memoryview, descriptor: int) -> None:
    """From now on, what this process writes to a `view` stays in this process."""
    remap = ctypes.CDLL(None).mmap
    remap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
    address, access = (
        ctypes.addressof(ctypes.c_char.from_buffer(memory)),
        mmap.PROT_READ | mmap.PROT_WRITE,
    )
    remap(address, len(memory), access, mmap.MAP_PRIVATE | _MAP_FIXED, descriptor, 0)
