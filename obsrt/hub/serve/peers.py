"""Which user is at the other end of a TCP connection within this host."""

import ipaddress
import os
import socket
import struct
from pathlib import Path


def is_own_user(connection: socket.socket) -> bool:
    """Or root. The kernel lists the client's socket with its owner."""
    client, server = _end(*connection.getpeername()[:2]), _end(*connection.getsockname()[:2])
    for table in Path("/proc/net").glob("tcp*"):
        for line in table.read_text().splitlines()[1:]:
            _, local, remote, _, _, _, _, user, _, inode, *_ = line.split()
            # A socket that was closed has no inode, and is listed as root's.
            may_be = local.endswith(f":{client[1]:04X}") and inode != "0"
            if may_be and (_parsed(local), _parsed(remote)) == (client, server):
                return int(user) in (0, os.geteuid())
    return False


def _end(host: str | bytes, port: int) -> tuple[object, int]:
    address = ipaddress.ip_address(host)
    return getattr(address, "ipv4_mapped", None) or address, port


def _parsed(text: str) -> tuple[object, int]:
    """The address is in words of 32 bits, each in the processor's order."""
    digits, _, port = text.partition(":")
    words = (int(digits[at : at + 8], 16) for at in range(0, len(digits), 8))
    return _end(b"".join(struct.pack("=I", each) for each in words), int(port, 16))
