"""The address check as a plain function. Nothing here opens a connection."""

import asyncio
import socket
import threading
from ipaddress import ip_address, ip_network

import pytest

from relay.endpoints.addresses import Resolver, is_allowed

INNER_V4 = """0.0.0.0 10.0.0.1 100.64.0.1 100.100.100.200 127.0.0.1 127.255.0.1 168.63.129.16 169.254.169.254
    172.16.0.1 192.0.0.192 192.168.1.1 198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255"""
INNER_V6 = ":: ::1 fe80::1 fe80::1%eth0 fec0::1 fc00::1 fd00:ec2::254 ff0e::1 2001:db8::1 64:ff9b:1::a00:1"


def disguises(text):
    digits = ip_address(text).packed.hex()
    return [
        f"::ffff:{text}",
        f"::{text}",
        f"::ffff:0:{text}",
        f"64:ff9b::{text}",
        f"2002:{digits[:4]}:{digits[4:]}::1",
        f"2001:0:808:808::{ip_address(int(ip_address(text)) ^ 0xFFFFFFFF)}",
    ]


def test_an_inner_address_is_refused_in_every_disguise():
    inner = [*INNER_V6.split(), *(each for text in INNER_V4.split() for each in [text, *disguises(text)])]
    assert [text for text in inner if is_allowed(ip_address(text))] == []


@pytest.mark.parametrize("text", ["8.8.8.8", "::ffff:8.8.8.8", "64:ff9b::8.8.8.8", "2606:4700::1111"])
def test_a_public_address_is_allowed(text):
    assert is_allowed(ip_address(text))


def test_an_allowed_network_opens_itself_and_no_other():
    allowed = [ip_network("10.1.0.0/16")]
    texts = ["10.1.2.3", "::ffff:10.1.2.3", "10.2.0.1", "::1"]
    assert [is_allowed(ip_address(text), allowed) for text in texts] == [True, True, False, False]


async def test_names_that_never_resolve_delay_no_other_and_take_one_thread_each(monkeypatch):
    released, asked = threading.Event(), []

    def getaddrinfo(host, *_, **__):
        asked.append(host)
        if host != "quick.test":
            released.wait()
            raise socket.gaierror("no answer")
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", 0))]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    resolve = Resolver()
    stuck = [asyncio.ensure_future(resolve(f"dead-{n % 50}.test")) for n in range(100)]
    await asyncio.sleep(0)
    stuck.pop().cancel()
    try:
        assert await asyncio.wait_for(resolve("quick.test"), 30) == ["127.0.0.1"]
    finally:
        released.set()
    assert {type(error) for error in await asyncio.gather(*stuck, return_exceptions=True)} == {
        socket.gaierror
    }
    assert len(asked) == 51
