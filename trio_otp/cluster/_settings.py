"""A node's options, validated on the line that gives them."""

from __future__ import annotations

import re
import ssl
from dataclasses import dataclass
from typing import Final, TypedDict

from .._util.formatting import safe_repr
from .._util.validation import check_seconds, make_int_validator
from ._url import BrokerAddress, parse_url

NODE_NAME_PATTERN: Final = re.compile(r"[\w.@:-]{1,100}")


class NodeOptions(TypedDict, total=False):
    """The options of `open_node` and `node`.

    Attributes:
        cluster: Separates the clusters that share a broker. Default `"default"`.
        lease: The seconds of silence after which a node counts as dead. Default 10. Give every
            node of a cluster the same.
        backlog: The bytes that may wait in this node's inbox, and in each of its outboxes,
            before senders are blocked. Default 64 MiB.
        connect_timeout: The seconds allowed for connecting to the broker and joining. Default 5.
        ssl_context: For a `rediss://` URL. By default the certificate is verified against the
            system's certificate authorities, and so is the host name.
    """

    cluster: str
    lease: float
    backlog: int
    connect_timeout: float
    ssl_context: ssl.SSLContext | None


@dataclass(frozen=True, slots=True)
class Settings:
    name: str
    address: BrokerAddress
    cluster: str
    lease: float
    backlog: int
    connect_timeout: float

    @property
    def heartbeat_interval(self) -> float:
        """The seconds between two renewals of the lease."""
        return min(self.lease / 5, self.address.health_check_interval or 1, 1)


def validate_name(parameter: str, name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"{parameter} must be a str, not {safe_repr(name)}")
    if not NODE_NAME_PATTERN.fullmatch(name):
        raise ValueError(
            f"{parameter} must be 1 to 100 letters, digits or _.@:- and not {safe_repr(name)}"
        )
    return name


def make_settings(name: str, url: str, options: NodeOptions) -> Settings:
    known = NodeOptions.__optional_keys__
    if unknown := options.keys() - known:
        raise TypeError(f"a node has no option {min(unknown)!r}, only {', '.join(sorted(known))}")
    lease = check_seconds("lease", options.get("lease", 10))
    if not 0.1 <= lease <= 3600:
        raise ValueError(f"lease must be from 0.1 to 3600 seconds, not {lease!r}")
    backlog = options.get("backlog", 64 << 20)
    make_int_validator(1024)("backlog", backlog)
    validate_name("a node's name", name)
    address = parse_url(url, options.get("ssl_context"))
    connect_timeout = options.get("connect_timeout", address.connect_timeout or 5)
    if address.connect_timeout not in (None, connect_timeout):
        raise ValueError(
            "the broker's URL has socket_connect_timeout, which cannot take effect beside "
            f"connect_timeout={connect_timeout!r}"
        )
    return Settings(
        name,
        address,
        validate_name("cluster", options.get("cluster", "default")),
        lease,
        backlog,
        check_seconds("connect_timeout", connect_timeout),
    )
