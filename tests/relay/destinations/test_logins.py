"""Credentials: where they come from, and that new ones are taken up."""

import asyncio
import json
import os
import struct
import sys
import time
from base64 import urlsafe_b64encode
from contextlib import closing, suppress
from types import SimpleNamespace

import pytest

import relay
from relay.errors import Unreachable
from relay.testing.conformance import Harness, attempt, message, until_acknowledged, using
from tests.support.brokers import HOST, URL_PASSWORD, KafkaMock, NatsServer, need_module
from tests.support.consumers import (
    KafkaHarness,
    MqttHarness,
    NatsHarness,
    RabbitMQHarness,
    RedisHarness,
    SqsHarness,
)
from tests.support.receiver import Receiver, reply

API_VERSIONS, SASL_HANDSHAKE, SASL_AUTHENTICATE = 18, 17, 36


def send(harness):
    return using(harness.destination(), lambda destination: attempt(destination, [message()]))[0]


@pytest.mark.parametrize(
    ("kind", "server"),
    [
        (RabbitMQHarness, "rabbitmq"),
        (RedisHarness, "redis_server"),
        (NatsHarness, "nats_server"),
        (MqttHarness, "mosquitto"),
    ],
)
def test_an_address_is_read_again_when_its_file_changes(request, tmp_path, kind, server):
    harness, secret = kind(request.getfixturevalue(server)), tmp_path / "address"
    secret.write_text(harness.to.replace(URL_PASSWORD, "expired") + "\n")
    (tmp_path / "relay.toml").write_text(
        harness.route().replace(f'to = "{harness.to}"', f'to_file = "{secret}"')
    )
    app = relay.App(root=tmp_path)
    app.check()

    async def work(destination):
        assert isinstance((await attempt(destination, [message()]))[0], Unreachable)
        secret.write_text(harness.to)
        await until_acknowledged(destination, [message()])

    using(app.routes[0].target, work)


def test_an_aws_route_recovers_once_there_are_credentials(moto, tmp_path, monkeypatch):
    harness, credentials = SqsHarness(moto), tmp_path / "credentials"
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in "AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE", "BOTO_CONFIG":
        monkeypatch.setenv(name, str(credentials))
    del harness.settings["access_key_id"], harness.settings["secret_access_key"]

    async def work(destination):
        [refusal] = await attempt(destination, [message()])
        assert isinstance(refusal, Unreachable) and "credentials" in str(refusal)
        credentials.write_text(
            "[default]\naws_access_key_id = testing\naws_secret_access_key = not-a-real-key\n"
        )
        assert await attempt(destination, [message()]) == [None]

    using(harness.destination(), work)


class TestNatsCredentials:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        """One that trusts an operator's accounts. `credentials` is the text of a user's file."""
        nkeys = need_module("nkeys")
        kinds = nkeys.PREFIX_BYTE_OPERATOR, *[nkeys.PREFIX_BYTE_ACCOUNT] * 2, nkeys.PREFIX_BYTE_USER
        operator, system, account, user = (
            nkeys.from_seed(nkeys.encode_seed(os.urandom(32), k)) for k in kinds
        )

        def jwt(issuer, subject, kind, **claims):
            names = {"iss": issuer.public_key.decode(), "sub": subject.public_key.decode()}
            parts = (
                {"typ": "JWT", "alg": "ed25519-nkey"},
                names | {"nats": {"type": kind, "version": 2, **claims}},
            )
            signed = b".".join(urlsafe_b64encode(json.dumps(part).encode()).rstrip(b"=") for part in parts)
            return (signed + b"." + urlsafe_b64encode(issuer.sign(signed)).rstrip(b"=")).decode()

        free = dict.fromkeys(["subs", "data", "payload"], -1)
        limits = free | {"conn": -1, "disk_storage": -1, "streams": -1}
        accounts = {
            system.public_key.decode(): jwt(operator, system, "account"),
            account.public_key.decode(): jwt(operator, account, "account", limits=limits),
        }
        settings = (
            f'operator: "{jwt(operator, operator, "operator")}"\n'
            f"system_account: {system.public_key.decode()}\n"
            f"resolver: MEMORY\nresolver_preload: {json.dumps(accounts)}"
        )
        with NatsServer(tmp_path_factory.mktemp("operator"), more=settings) as server:
            server.credentials = "".join(
                f"-----BEGIN {name}-----\n{text}\n------END {name}------\n\n"
                for name, text in [
                    ("NATS USER JWT", jwt(account, user, "user", **free)),
                    ("USER NKEY SEED", user.seed.decode()),
                ]
            )
            yield server

    @pytest.fixture
    def harness(self, server, tmp_path):
        from relay.destinations.nats import NatsOptions

        harness = Harness()
        harness.to, harness.options = (
            f"nats://{HOST}:{server.port}",
            NatsOptions(credentials_file=tmp_path / "c"),
        )
        return harness

    def test_a_file_that_was_saved_on_windows_logs_in(self, server, harness):
        from relay.destinations.nats import client_settings

        async def add_stream():
            settings = client_settings(harness.to, harness.options)
            async with await need_module("nats").connect(**settings, connect_timeout=30) as client:
                await client.jetstream(timeout=30).add_stream(name="all", subjects=["conformance.>"])

        harness.options.credentials_file.write_text(server.credentials, "utf-8-sig", newline="\r\n")
        asyncio.run(add_stream())
        assert send(harness) is None

    @pytest.mark.parametrize(
        ("spoilt", "complaint"),
        [
            (("USER JWT", "NOTE"), "has no JWT"),
            (("NKEY SEED", "NOTE"), "has no SEED"),
            (("\nSU", "\nX"), "not valid"),
        ],
    )
    def test_a_file_that_lacks_a_part_is_refused_at_once(self, server, harness, spoilt, complaint):
        harness.options.credentials_file.write_text(server.credentials.replace(*spoilt))
        with pytest.raises(ValueError, match=complaint):
            harness.destination()


def msk_token():
    return "from-a-function", time.time() * 1000 + 900_000


def no_token():
    raise RuntimeError("no role to assume")


class TestKafkaSasl:
    @pytest.fixture(scope="class")
    @classmethod
    def mock(cls, tmp_path_factory):
        with KafkaMock(tmp_path_factory.mktemp("sasl")) as mock:
            yield mock

    def logging_in(self, mock, login="", **settings):
        """Returns a message's result and what the client logged in with. The mock has no SASL of its own."""
        logins = set()

        async def read(reader):
            return await reader.readexactly(struct.unpack(">i", await reader.readexactly(4))[0])

        async def answer(request, replies, requests):
            kind, version, number, name_length = struct.unpack_from(">hh4sh", request)
            if kind == SASL_HANDSHAKE:
                return number + struct.pack(">hi", 0, 0)
            if kind == SASL_AUTHENTICATE:
                logins.add(request[14 + name_length :])
                return number + struct.pack(">hhi", 0, -1, 0)
            if kind == API_VERSIONS and version > 0:  # the first version is the easiest to add to
                return number + struct.pack(">hi3h", 35, 1, API_VERSIONS, 0, 0)
            requests.write(struct.pack(">i", len(request)) + request)
            reply = await read(replies)
            if kind != API_VERSIONS:
                return reply
            [count] = struct.unpack_from(">i", reply, 6)
            added = struct.pack(">i6h", count + 2, SASL_HANDSHAKE, 0, 1, SASL_AUTHENTICATE, 0, 0)
            return reply[:6] + added + reply[10:]

        async def serve(reader, writer):
            replies, requests = await asyncio.open_connection(HOST, mock.port)
            with suppress(OSError, EOFError), closing(writer), closing(requests):
                while request := await read(reader):
                    reply = await answer(request, replies, requests)
                    writer.write(struct.pack(">i", len(reply)) + reply)

        async def run():
            with closing(await asyncio.start_server(serve, HOST, 0)) as front:
                port = front.sockets[0].getsockname()[1]
                mock.control("advertise", HOST, port)
                harness = KafkaHarness(mock, **settings)
                harness.to = f"SASL_PLAINTEXT://{login}{HOST}:{port}"
                return await asyncio.to_thread(send, harness)

        return asyncio.run(run()), b" ".join(logins)

    def test_a_password(self, mock):
        assert self.logging_in(mock, "me:p%40ss@") == (None, b"\0me\0p@ss")

    @pytest.mark.parametrize(
        ("settings", "token"),
        [({"oauth_token": "as-given"}, b"as-given"), ({"oauth_callback": "tokens:make"}, b"from-a-function")],
    )
    def test_a_token_that_is_given_or_made_by_a_function(self, mock, monkeypatch, settings, token):
        monkeypatch.setitem(sys.modules, "tokens", SimpleNamespace(make=msk_token))
        result, login = self.logging_in(mock, sasl_mechanism="OAUTHBEARER", **settings)
        assert result is None and b"auth=Bearer " + token in login

    def test_a_function_that_fails_is_named_and_uses_no_attempt(self, mock, monkeypatch):
        monkeypatch.setitem(sys.modules, "tokens", SimpleNamespace(make=no_token))
        result, _ = self.logging_in(mock, sasl_mechanism="OAUTHBEARER", oauth_callback="tokens:make")
        assert isinstance(result, Unreachable) and "no role to assume" in str(result)

    def test_a_token_from_an_identity_provider(self, mock, monkeypatch):
        monkeypatch.setenv("no_proxy", HOST)
        claims = json.dumps({"sub": "relay", "exp": int(time.time()) + 900}).encode()
        token = f"e30.{urlsafe_b64encode(claims).decode().rstrip('=')}.c2ln"
        answer = reply(
            200, "content-type: application/json", body=json.dumps({"access_token": token}).encode()
        )
        with Receiver(lambda _: answer) as provider:
            settings = {"oauth_token_url": provider.url, "oauth_scope": "write"}
            result, login = self.logging_in(mock, "id:secret@", sasl_mechanism="OAUTHBEARER", **settings)
        assert result is None and token.encode() in login
        asked = provider.requests[0]
        assert asked.headers["authorization"] == "Basic aWQ6c2VjcmV0" and b"scope=write" in asked.body

    def test_an_identity_provider_that_refuses_is_named(self, mock, monkeypatch):
        monkeypatch.setenv("no_proxy", HOST)
        with Receiver(lambda _: reply(401)) as provider:
            settings = {"sasl_mechanism": "OAUTHBEARER", "oauth_token_url": provider.url}
            result, _ = self.logging_in(mock, "id:hush-hush@", **settings)
        assert isinstance(result, Unreachable) and "token" in str(result) and "hush" not in str(result)
