"""This host's interfaces and routes."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import socket
import struct
from collections.abc import Collection
from pathlib import Path

_SIOCGIFADDR = 0x8915


def interfaces() -> list[tuple[str, str]]:
    """Return each interface's name with each of its addresses, IPv4 first. This needs Linux."""
    found = []
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # The interface may have no IPv4 address.
                reply = fcntl.ioctl(handle, _SIOCGIFADDR, struct.pack("256s", os.fsencode(name)))
                found.append((name, socket.inet_ntoa(reply[20:24])))
    with contextlib.suppress(OSError):
        for line in Path("/proc/net/if_inet6").read_text().splitlines():
            address, *_, name = line.split()
            found.append((name, socket.inet_ntop(socket.AF_INET6, bytes.fromhex(address))))
    return found


def interface_of(address: str) -> str | None:
    wanted = "127.0.0.1" if address.startswith("127.") else address
    return next((name for name, each in interfaces() if each == wanted), None)


def list_interfaces() -> str:
    """List the interfaces, except those with only a link-local address, such as a veth."""
    names = {name for name, address in interfaces() if not address.startswith("fe80:")}
    return ", ".join(sorted(names)) or "none"


def gloo_endpoint() -> tuple[str | None, str | None]:
    """Return the address and interface on which gloo will listen, as torch chooses them."""
    named = os.environ.get("GLOO_SOCKET_IFNAME", "")
    if len(named) > 1:
        name = named.split(",")[0]
        return next((address for each, address in interfaces() if each == name), None), name
    with contextlib.suppress(OSError, UnicodeError):
        for *_, target in socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM):
            if interface := interface_of(str(target[0])):
                return str(target[0]), interface
    return "127.0.0.1", interface_of("127.0.0.1")


def is_loopback(address: str | None) -> bool:
    return address is not None and (address.startswith("127.") or address == "::1")


def nccl_selects(setting: str, names: Collection[str]) -> bool:
    """NCCL_SOCKET_IFNAME lists prefixes. A leading "^" excludes them, and "=" makes them exact."""
    exclude, exact = setting.startswith("^"), setting.removeprefix("^").startswith("=")
    listed = tuple(filter(None, re.sub(r":\d*", "", setting.lstrip("^=")).split(",")))
    return not listed or any(
        (name in listed if exact else name.startswith(listed)) != exclude for name in names
    )


def describe_route(host: str, port: int) -> str:
    """Say which address and interface a connection uses. No packet is sent to the host."""
    try:
        family, kind, _, _, target = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    except (OSError, UnicodeError):
        return f"{host}:{port}, a name that does not resolve here"
    where = f"{host}:{port}" + ("" if target[0] == host else f" ({target[0]})")
    try:
        with socket.socket(family, kind) as handle:
            handle.connect(target)
            source = handle.getsockname()[0]
    except OSError:
        return f"{where}, to which no interface has a route ({list_interfaces()})"
    return f"{where} from {source} on interface {interface_of(source) or 'unknown'}"
