"""How many bytes a process's TCP connections have carried. /proc/PID/io misses `send` and `recv`."""

from __future__ import annotations

import contextlib
import os
import socket
import struct
from collections.abc import Iterator

from campaign.node.diagnostics import ignoring

# From Linux's netlink.h, sock_diag.h, inet_diag.h and tcp.h.
_SOCK_DIAG, _BY_FAMILY, _DUMP_REQUEST, _TCP_INFO = 4, 20, 0x301, 2
_ESTABLISHED = 1 << 1
_HEADER, _INODE_AT, _ATTRIBUTES_AT, _BYTES_AT = 16, 84, 88, 120


def carried() -> dict[int, int]:
    """Bytes sent and received, by each connection's inode. Empty where the kernel does not tell."""
    counts: dict[int, int] = {}
    for family in (socket.AF_INET, socket.AF_INET6):
        with ignoring("read the kernel's TCP counters", AttributeError, OSError, struct.error):
            for message in _connections(family):
                counts[struct.unpack_from("=I", message, _INODE_AT)[0]] = _bytes_in(message)
    return counts


def _connections(family: int) -> Iterator[bytes]:
    query = struct.pack("=BBBxI48x", family, socket.IPPROTO_TCP, 1 << (_TCP_INFO - 1), _ESTABLISHED)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _SOCK_DIAG) as kernel:
        kernel.settimeout(1)
        kernel.send(struct.pack("=IHH8x", _HEADER + len(query), _BY_FAMILY, _DUMP_REQUEST) + query)
        while True:
            data, at = kernel.recv(1 << 16), 0
            while at < len(data):
                length, kind = struct.unpack_from("=IH", data, at)
                if kind != _BY_FAMILY:
                    return
                yield data[at : at + length]
                at += _aligned(length)


def _bytes_in(message: bytes) -> int:
    at = _ATTRIBUTES_AT
    while at < len(message):
        length, kind = struct.unpack_from("=HH", message, at)
        if kind == _TCP_INFO:
            return int(sum(struct.unpack_from("=QQ", message, at + 4 + _BYTES_AT)))
        at += _aligned(length)
    return 0


def _aligned(length: int) -> int:
    return max(4, (length + 3) & ~3)


def sockets_of(pid: int) -> Iterator[int]:
    """Their inodes, without the standard streams, since output is not work."""
    with ignoring(f"list the descriptors of process {pid}"):
        for name in set(os.listdir(f"/proc/{pid}/fd")) - {"0", "1", "2"}:
            with contextlib.suppress(OSError):  # closed since the listing
                if (target := os.readlink(f"/proc/{pid}/fd/{name}")).startswith("socket:["):
                    yield int(target[8:-1])
