"""Addresses and the operator's proxy. The resolver and the dialer are injected, so only mock hosts are ever dialled."""

import select
import socket

from enforcer.gateway import addresses
from tests.helpers.box import PERMIT_ALL, forbid
from tests.helpers.hosts import OTHER, PUBLIC, Injected, say

PRIVATE = [
    *("127.0.0.1", "127.9.9.9", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1", "100.64.0.1", "169.254.169.254"),
    *("100.100.100.200", "168.63.129.16", "192.0.0.192", "224.0.0.1", "255.255.255.255", "::1", "::", "fe80::1"),
    *("fd00:ec2::254", "fec0::1", "ff02::1", "::ffff:10.0.0.1", "::10.0.0.1", "64:ff9b::a9fe:a9fe", "2002:7f00:1::"),
    *("64:ff9b:1::1", "2001:0:5db8:d822::80ff:fffe"),
]


def connecting(proxy, host):
    with proxy.connect() as connection:
        connection.sendall(f"CONNECT {host}:443 HTTP/1.1\r\nProxy-Authorization: {proxy.credentials}\r\n\r\n".encode())
        return connection.recv(65536).decode()


def test_no_private_address_is_dialled_whatever_the_policy_says(gateway, host):
    names = {f"n{index}.example": [PUBLIC, address] for index, address in enumerate(PRIVATE)}
    network = Injected(names | {"localhost": ["127.0.0.1"], "wiki.corp": ["10.0.0.1"]}, host())
    proxy = gateway(PERMIT_ALL, network, ("*.corp",))
    for name in (*names, "localhost", *(f"[{address}]" if ":" in address else address for address in PRIVATE)):
        reply = connecting(proxy, name)
        assert reply.startswith("HTTP/1.1 403") and "[enforcement:reach-floor]" in reply, name
    assert network.dialled == []
    assert connecting(proxy, "wiki.corp").startswith("HTTP/1.1 200")
    assert network.dialled == ["10.0.0.1"]


def test_a_denied_name_is_never_resolved_and_each_address_is_decided_and_pinned(gateway, host):
    site = host(name="good.example")
    network = Injected({"good.example": [OTHER, PUBLIC], "wrapped.example": ["::ffff:8.8.8.8", PUBLIC]}, site)
    policy = PERMIT_ALL + forbid("name", "net:connect", 'context.input.host like "*.bad.example"')
    policy += forbid("address", "net:connect", 'context.input has ip4 && context.input.ip4 == "8.8.8.8"')
    proxy = gateway(policy, network)
    denial = "policy denied this operation on 'data.bad.example:443' [policy: name].\n"
    assert connecting(proxy, "DATA.bad.example.").endswith(f"\r\n\r\n{denial}")
    assert "[policy: address]" in connecting(proxy, "wrapped.example")
    assert "502" in connecting(proxy, "unknown.example")
    assert proxy.fetch(site).body == b"ok"
    assert (network.resolved, network.dialled) == (
        ["wrapped.example", "unknown.example", "good.example"],
        [OTHER, PUBLIC],
    )


def test_an_address_that_wraps_another_is_spelt_both_ways():
    assert addresses.inputs_of("2002:808:808::") == {"ip": "8.8.8.8", "ip4": "8.8.8.8", "ip6": "2002:808:808::"}
    assert addresses.inputs_of("2606:4700:0::1") == {"ip": "2606:4700::1", "ip6": "2606:4700::1"}
    assert all(map(addresses.is_public, (PUBLIC, "2606:4700::1", "64:ff9b::808:808")))


def test_the_operators_proxy_is_used_and_is_no_way_round_the_guard(gateway, host):
    site = host(name="far.example")

    def relay(handler):
        if handler.command != "CONNECT":
            return say(handler, b"relayed for " + handler.headers["Proxy-Authorization"].encode())
        handler.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        with socket.create_connection(("127.0.0.1", site.port)) as far:
            ends = {far: handler.connection, handler.connection: far}
            while data := (source := select.select([*ends], [], [])[0][0]).recv(65536):
                ends[source].sendall(data)
        return None

    corporate, url = host(relay, secure=False), "http://ann:p%40ss@10.9.9.9:3128"
    names = {"inside.example": ["10.0.0.1"], "a.near.example": [PUBLIC]}
    network = Injected(names, corporate, HTTPS_PROXY=url, http_proxy=url, NO_PROXY=".near.example")
    proxy = gateway(PERMIT_ALL, network)
    assert proxy.fetch(site).body == b"ok"
    assert proxy.raw("GET http://far.example/a HTTP/1.0").endswith("relayed for Basic [REDACTED]")
    assert "reach-floor" in connecting(proxy, "inside.example")
    assert "200" in connecting(proxy, "a.near.example")
    assert [(seen.target, seen.headers["Proxy-Authorization"]) for seen in corporate.seen] == [
        (site.authority, "Basic YW5uOnBAc3M="),
        ("http://far.example/a", "Basic YW5uOnBAc3M="),
    ]
    assert (network.dialled, site.seen[0].headers["Proxy-Authorization"]) == (["10.9.9.9"] * 2 + [PUBLIC], None)


def test_a_proxy_that_cannot_be_used_is_not_gone_round(gateway, host):
    network = Injected({"far.example": [PUBLIC]}, host(), HTTPS_PROXY="socks5://ann:password@host")
    reply = connecting(gateway(PERMIT_ALL, network), "far.example")
    assert "HTTPS_PROXY must look like http://HOST:PORT" in reply
    assert ("password" in reply, network.dialled) == (False, [])


def test_a_chunked_body_over_the_limit_is_refused(gateway, host):
    site = host(name="good.example")
    proxy = gateway(PERMIT_ALL, Injected({"good.example": [PUBLIC]}, site), limit=500_000)
    replies = [proxy.fetch(site, "/", "POST", iter([bytes(100_000)] * count)) for count in (5, 6)]
    assert [reply.status for reply in replies] == [200, 413]
    assert b"limit of 500,000 bytes" in replies[1].body
    assert [len(seen.body) for seen in site.seen] == [500_000]
