"""Parsing the broker's URL. No test here makes a connection."""

import ssl

import pytest

from trio_otp import cluster
from trio_otp.cluster._url import parse_url


@pytest.mark.parametrize(
    ("url", "pattern"),
    [
        ("http://:hunter2@host", "must start with redis://"),
        ("redis://", "has no host"),
        ("redis://user:hunter2/x@host", "invalid host or port"),
        ("redis://user:1?hunter2@host", "must be percent-encoded"),
        ("redis://user:1#hunter2@host", "must be percent-encoded"),
        ("redis://host:99999", "invalid host or port"),
        ("redis://host/hunter2", "not a number"),
        ("redis://host?hunter2=1", "has an option, which cannot take effect"),
        ("redis://host?max_connections=5", "has max_connections, which cannot take effect"),
        ("redis://host?retry_on_timeout=true", "has retry_on_timeout, which cannot take effect"),
        ("redis://host?protocol=4", "protocol other than"),
        ("redis://host?client_name=a+b", "client_name"),
        ("redis://host?socket_timeout=-1", "socket_timeout that is not a number"),
        ("redis://host?socket_keepalive=maybe", "neither true nor false"),
        ("redis://host?master_name=main", "master_name, which takes effect only"),
        ("redis://one,two", "several hosts"),
        ("sentinel://host/0", "needs master_name"),
        ("unix://relative.sock", "absolute path"),
        ("redis://host?ssl_ca_certs=ca.pem", "rediss://.*ssl_ca_certs"),
        ("redis://host?ssl_cert_reqs=required", "rediss://.*ssl_cert_reqs"),
        ("rediss://host?ssl_cert_reqs=none", "weaken verification with ssl_cert_reqs"),
        ("rediss://host?ssl_cert_reqs=CERT_OPTIONAL", "weaken verification with ssl_cert_reqs"),
        ("rediss://host?ssl_check_hostname=False", "weaken verification with ssl_check_hostname"),
        ("rediss://host?ssl_keyfile=key.pem", "without ssl_certfile"),
        ("rediss://host?ssl_ca_certs=/no/such/file", "cannot be loaded"),
    ],
)
def test_invalid_url_raises_without_quoting_password(url, pattern):
    with pytest.raises(ValueError, match=pattern) as raised:
        cluster.node("a", url)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("value", ["required", "CERT_REQUIRED", "ssl.CERT_REQUIRED"])
def test_ssl_cert_reqs_required_keeps_verification(value):
    context = parse_url(f"rediss://host:6380/0?ssl_cert_reqs={value}").connection.tls
    assert (context.verify_mode, context.check_hostname) == (ssl.CERT_REQUIRED, True)


def test_option_that_conflicts_with_keyword_is_refused():
    with pytest.raises(ValueError, match="socket_connect_timeout"):
        cluster.node("a", "redis://host?socket_connect_timeout=1", connect_timeout=2)
    with pytest.raises(ValueError, match="ssl_ca_certs, which cannot take effect"):
        cluster.node("a", "rediss://host?ssl_ca_certs=x", ssl_context=ssl.create_default_context())


@pytest.mark.parametrize(
    "url",
    [
        "redis+sentinel://:p%40ss@one,[::1]:5000/main/2",
        "valkey+sentinel://:p@ss@one:26379,[::1]:5000/main?db=2",
        "sentinel://:p%40ss@one:26379/2;sentinel://:p%40ss@[::1]:5000/2?master_name=main",
    ],
)
def test_sentinel_url_spellings(url):
    address = parse_url(url)
    assert address.hosts == (("one", 26379), ("::1", 5000))
    assert (address.sentinel.master_name, address.sentinel.password) == ("main", None)
    assert (address.connection.db, address.connection.password) == (2, "p@ss")
    assert "p@ss" not in repr(address)
