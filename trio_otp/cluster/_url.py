"""Parsing the broker's URL. No error quotes text that could be a misplaced password."""

from __future__ import annotations

import re
import ssl
from dataclasses import dataclass, field
from typing import Final, NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

from .._util.formatting import safe_repr

_TCP_SCHEMES: Final = ("redis", "valkey")
_TLS_SCHEMES: Final = ("rediss", "valkeys")
_UNIX_SCHEMES: Final = ("unix", "redis+unix", "valkey+unix", "redis+socket")
_SENTINEL_SCHEMES: Final = ("sentinel", *(f"{s}+sentinel" for s in _TCP_SCHEMES + _TLS_SCHEMES))
_TLS_FILE_OPTIONS: Final = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_TLS_OPTIONS: Final = (*_TLS_FILE_OPTIONS, "ssl_cert_reqs", "ssl_check_hostname")
_SENTINEL_OPTIONS: Final = ("master_name", "sentinel_username", "sentinel_password")
_OPTIONS: Final = (
    *("db", "virtual_host", "username", "password", "first_run", "protocol", "client_name"),
    *("socket_timeout", "socket_connect_timeout", "socket_keepalive", "health_check_interval"),
    *_TLS_OPTIONS,
    *_SENTINEL_OPTIONS,
)
_TRUE_SPELLINGS: Final = ("true", "t", "yes", "y", "1")
_FALSE_SPELLINGS: Final = ("false", "f", "no", "n", "0")
_CERT_REQUIRED_SPELLINGS: Final = ("required", "cert_required", "ssl.cert_required", "2")


class Host(NamedTuple):
    name: str  # the path of a Unix socket if `port` is None
    port: int | None

    def __str__(self) -> str:
        return self.name if self.port is None else f"{self.name}:{self.port}"


@dataclass(frozen=True, slots=True)
class ConnectionOptions:
    db: int
    username: str | None
    password: str | None = field(repr=False)
    tls: ssl.SSLContext | None
    protocol: int
    client_name: str | None
    socket_timeout: float | None
    socket_keepalive: bool


@dataclass(frozen=True, slots=True)
class SentinelOptions:
    master_name: str
    username: str | None
    password: str | None = field(repr=False)


@dataclass(frozen=True, slots=True)
class BrokerAddress:
    hosts: tuple[Host, ...]  # the broker, or the sentinels if `sentinel` is set
    sentinel: SentinelOptions | None
    connection: ConnectionOptions
    connect_timeout: float | None
    health_check_interval: float | None
    first_run: str  # the run id of a broker that is known never to have granted a name before

    def __str__(self) -> str:
        return safe_repr(",".join(map(str, self.hosts)))


def parse_url(url: str, ssl_context: ssl.SSLContext | None = None) -> BrokerAddress:
    if not isinstance(url, str):
        raise TypeError(f"the broker's URL must be a str, not a {type(url).__name__}")
    url = url.strip()
    if "://" not in url and not url.startswith("unix:"):
        url = ("unix://" if url.startswith("/") else "redis://") + url
    # Celery lists its sentinels as complete URLs that are separated by semicolons.
    *other_urls, url = re.split(r";\s*(?=sentinel://)", url.removesuffix(";"))
    scheme, user_info, hosts, path, query = _split_url(url)
    for other_url in reversed(other_urls):
        _, other_user_info, other_hosts, other_path, other_query = _split_url(other_url)
        user_info, path = other_user_info or user_info, other_path or path
        hosts, query = other_hosts + hosts, query | other_query

    sentinel, db = None, path.strip("/")
    if scheme in _UNIX_SCHEMES:
        if hosts or not path:
            raise _url_error("needs an absolute path, as in unix:///run/valkey.sock")
        hosts, db = (Host(unquote(path), None),), ""
    elif not hosts:
        raise _url_error("has no host: write it as redis://127.0.0.1:6379")
    if scheme in _SENTINEL_SCHEMES:
        sentinel, db = _parse_sentinel_options(db, query)
    elif len(hosts) > 1:
        raise _url_error("has several hosts, which only redis+sentinel:// accepts")
    elif names := query.keys() & _SENTINEL_OPTIONS:
        raise _url_error(f"has {min(names)}, which takes effect only with redis+sentinel://")

    return BrokerAddress(
        hosts,
        sentinel,
        _parse_connection_options(user_info, db, query, _make_tls(scheme, query, ssl_context)),
        _parse_seconds(query, "socket_connect_timeout"),
        _parse_seconds(query, "health_check_interval"),
        query.get("first_run", ""),
    )


def _split_url(url: str) -> tuple[str, str, tuple[Host, ...], str, dict[str, str]]:
    """Return the scheme, the user information, the hosts, the path and the options."""
    match = re.fullmatch(r"(?s)([^:]*):(?://(?:([^/?#]*)@)?([^/?#]*))?([^?#]*)\??(.*)", url)
    if match is None or (scheme := match[1].lower()) not in (
        _TCP_SCHEMES + _TLS_SCHEMES + _UNIX_SCHEMES + _SENTINEL_SCHEMES
    ):
        raise _url_error(
            "must start with redis://, rediss://, valkey://, valkeys://, redis+sentinel:// or unix://"
        )
    _, user_info, host_list, path, query_text = match.groups(default="")
    default_port = 26379 if scheme in _SENTINEL_SCHEMES else 6379
    hosts = tuple(_parse_host(text, default_port) for text in host_list.split(",") if text)
    query = dict(parse_qsl(query_text, keep_blank_values=True))
    if "#" in query_text or (query.keys() - _OPTIONS and "@" in query_text):
        raise _url_error("has a misplaced # or ? (a password must be percent-encoded)")
    if unknown := query.keys() - _OPTIONS:
        name = min(unknown) if re.fullmatch("[a-z_]{1,40}", min(unknown)) else "an option"
        raise _url_error(f"has {name}, which cannot take effect; supported: {', '.join(_OPTIONS)}")
    return scheme, user_info, hosts, path, query


def _parse_host(text: str, default_port: int) -> Host:
    try:
        parts = urlsplit(f"//{text}")
        if parts.hostname:
            return Host(parts.hostname, default_port if parts.port is None else parts.port)
    except ValueError:
        pass
    raise _url_error("has an invalid host or port (a password must be percent-encoded)")


def _parse_sentinel_options(path: str, query: dict[str, str]) -> tuple[SentinelOptions, str]:
    """Return the options, and the part of `path` that is the database number."""
    master_name, db = query.get("master_name"), path
    if not master_name and not path.isdigit():
        master_name, _, db = map(unquote, path.partition("/"))
    if not master_name:
        raise _url_error("needs master_name, as in sentinel://host:26379/0?master_name=mymaster")
    username, password = query.get("sentinel_username"), query.get("sentinel_password")
    return SentinelOptions(master_name, username, password), db


def _parse_connection_options(
    user_info: str, db: str, query: dict[str, str], tls: ssl.SSLContext | None
) -> ConnectionOptions:
    db = query.get("db") or query.get("virtual_host") or db or "0"
    if not re.fullmatch(r"[0-9]{1,9}", db):
        raise _url_error("has a database that is not a number")
    if (protocol := query.get("protocol", "3")) not in ("2", "3"):
        raise _url_error("has a protocol other than 2 or 3")
    if not re.fullmatch(r"[!-~]*", client_name := query.get("client_name", "")):
        raise _url_error("has a client_name that is not printable ASCII without spaces")
    username, _, password = user_info.partition(":")
    return ConnectionOptions(
        db=int(db),
        username=unquote(username) or query.get("username"),
        password=unquote(password) or query.get("password"),
        tls=tls,
        protocol=int(protocol),
        client_name=client_name or None,
        socket_timeout=_parse_seconds(query, "socket_timeout"),
        socket_keepalive=_parse_bool(query, "socket_keepalive", default=False),
    )


def _parse_seconds(query: dict[str, str], name: str) -> float | None:
    """As in redis-py, zero and `None` both disable the option."""
    if (text := query.get(name, "")).lower() in ("", "none"):
        return None
    if not re.fullmatch(r"[0-9]{1,9}\.?[0-9]*|\.[0-9]+", text):
        raise _url_error(f"has a {name} that is not a number of seconds")
    return float(text) or None


def _parse_bool(query: dict[str, str], name: str, default: bool) -> bool:
    if name not in query:
        return default
    if query[name].lower() not in _TRUE_SPELLINGS + _FALSE_SPELLINGS:
        raise _url_error(f"has a {name} that is neither true nor false")
    return query[name].lower() in _TRUE_SPELLINGS


def _make_tls(
    scheme: str, query: dict[str, str], ssl_context: ssl.SSLContext | None
) -> ssl.SSLContext | None:
    if scheme.partition("+")[0] not in _TLS_SCHEMES:
        if ssl_context is not None or query.keys() & _TLS_OPTIONS:
            name = min(query.keys() & _TLS_OPTIONS, default="ssl_context")
            raise _url_error(f"must start with rediss:// or valkeys:// for {name} to take effect")
        return None
    if query.get("ssl_cert_reqs", "required").lower() not in _CERT_REQUIRED_SPELLINGS:
        raise _url_error("may not weaken verification with ssl_cert_reqs: give ssl_ca_certs")
    if not _parse_bool(query, "ssl_check_hostname", default=True):
        raise _url_error("may not weaken verification with ssl_check_hostname")
    if ssl_context is not None:
        if not isinstance(ssl_context, ssl.SSLContext):
            raise TypeError(f"ssl_context must be an ssl.SSLContext, not {safe_repr(ssl_context)}")
        if names := query.keys() & _TLS_OPTIONS:
            raise _url_error(f"has {min(names)}, which cannot take effect beside ssl_context")
        return ssl_context
    if "ssl_keyfile" in query and "ssl_certfile" not in query:
        raise _url_error("has ssl_keyfile, which cannot take effect without ssl_certfile")
    try:
        context = ssl.create_default_context(cafile=query.get("ssl_ca_certs"))
        if "ssl_certfile" in query:
            context.load_cert_chain(query["ssl_certfile"], query.get("ssl_keyfile"))
    except OSError as error:
        raise _url_error(f"names a TLS file that cannot be loaded: {safe_repr(error)}") from None
    return context


def _url_error(problem: str) -> ValueError:
    return ValueError(f"the broker's URL {problem}")
