"""The client against servers that misbehave, on the loop that workers use."""

import asyncio
import select
import socket
import threading
import time
from contextlib import ExitStack
from ipaddress import ip_address

import pytest

from relay.destinations.http import HttpClient, HttpError, Origin, Reply, Url
from relay.destinations.http.connection import MAX_REPLY_BYTES, Connection, Dropped
from relay.destinations.network import TlsOptions
from relay.errors import Unreachable
from tests.support.brokers import HOST, Certificates
from tests.support.receiver import Receiver, reply

uvloop = pytest.importorskip("uvloop")


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


def run(work, tls=None, **settings):
    async def main():
        client = HttpClient(tls or TlsOptions(), **{"connect_timeout": 10, "max_idle": 8, **settings})

        async def post(url, body=b""):
            url = Url.parse(url)
            start = url.target.join(client.request_line("POST", url.origin))
            return await client.send(
                url.origin, f"{start}content-length: {len(body)}\r\n\r\n".encode() + body
            )

        try:
            return await work(post)
        finally:
            client.close()

    return uvloop.run(main())


def statuses(url, count):
    async def work(post):
        return [(await post(url))[0] for _ in range(count)]

    return run(work)


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.01)


def then_hang_up(data):
    return lambda request: request.connection.sendall(data)


@pytest.mark.parametrize(
    "answer",
    [
        reply(200, body=b"ok"),
        b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n",
        b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\nlink: x\r\n\r\n" + reply(200),
        b"HTTP/1.1 200\r\ncontent-length: 0\r\n\r\n",
        reply(200, "set-cookie: id=\x01\x7f"),
        reply(200, "content-security-policy: one;\r\n\ttwo"),
        b"HTTP/1.1 200 OK\ncontent-length: 2\n\nok",
        b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2 \r\nok\r\n0\r\n\r\n",
    ],
)
def test_one_connection_serves_request_after_request(receiver, answer):
    receiver.answer = lambda request: answer
    assert statuses(receiver.url, 5) == [200] * 5
    assert len(receiver.connections) == 1


@pytest.mark.parametrize(
    "answer",
    [
        then_hang_up(b"HTTP/1.0 200 OK\r\n\r\nread until the end"),
        then_hang_up(reply(200)),
        then_hang_up(b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\ncut"),
        lambda request: reply(200, "connection: close"),
        lambda request: reply(200) + reply(500),
        lambda request: reply(200) + b"HTTP/1.1 5",
        lambda request: reply(200) + b"junk",
    ],
)
def test_a_connection_that_cannot_be_trusted_again_is_replaced(receiver, answer):
    receiver.answer = answer
    assert statuses(receiver.url, 3) == [200] * 3
    assert len(receiver.requests) == len(receiver.connections) == 3


LOOSE_HEADERS = [
    "content-length: 0",
    "content-length: 0, 0",
    "transfer-encoding: chunked",
    "x-frame-options : DENY",
    "no colon at all",
    "x-(name): caf\xe9",
    ": no name",
]


@pytest.mark.parametrize("line", LOOSE_HEADERS)
@pytest.mark.parametrize("before", [b"", b"\r\n", b"HTTP/1.1 103 Early Hints\r\n\r\n"])
def test_a_loosely_written_reply_counts_once_however_it_is_split(receiver, line, before):
    def answer(request):
        *start, last = (before + reply(200, line)).splitlines(keepends=True)
        for piece in start:
            request.connection.sendall(piece)
        return last

    receiver.answer = answer
    assert statuses(receiver.url, 2) == [200, 200] and len(receiver.requests) == 2


def test_a_loosely_written_refusal_keeps_its_headers():
    loose = Reply(reply(429, "Retry-After: 7", "content-length: 4", body=b"wait"))
    assert (loose.status, loose.headers["retry-after"], loose.body) == (429, "7", b"wait")


def test_a_kept_connection_that_the_server_drops_costs_no_attempt(receiver):
    answers = iter([reply(200), None, reply(201)])
    receiver.answer = lambda request: next(answers)
    assert statuses(receiver.url, 2) == [200, 201]


def test_a_request_that_is_cancelled_before_it_is_written_is_never_sent(receiver):
    async def work(post):
        await asyncio.gather(post(receiver.url), post(receiver.url))
        tasks = [asyncio.create_task(post(f"{receiver.url}/{name}")) for name in ("cancelled", "kept")]
        asyncio.get_running_loop().call_soon(tasks[0].cancel)
        assert (await tasks[1])[0] == 200
        await until(lambda: receiver.open_connections() == 1)

    run(work)
    assert [request.path for request in receiver.requests] == ["/", "/", "/kept"]


async def test_a_reply_that_comes_before_its_request_is_written_acknowledges_nothing(receiver):
    _, connection = await asyncio.get_running_loop().create_connection(Connection, HOST, receiver.port)
    connection.data_received(reply(200))
    connection.request(b"POST / HTTP/1.1\r\n\r\n", status := asyncio.Future())
    with pytest.raises(Dropped):
        await status


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"SSH-2.0\r\n",
        b"HTTP/1.1 200 OK\r\ncut: off",
        b"HTTP/1.1 100 Continue\r\n\r\n",
        b"HTTP/1.1 101 Switching\r\nconnection: upgrade\r\nupgrade: x\r\n\r\n",
    ],
)
def test_anything_short_of_a_final_reply_is_a_failure(receiver, data):
    receiver.answer = then_hang_up(data)
    with pytest.raises(HttpError):
        statuses(receiver.url, 1)
    assert len(receiver.requests) == 1


def endless(start):
    def answer(request):
        request.connection.sendall(start)
        for _ in range(1_000_000):
            request.connection.sendall(b"x" * 4096)

    return answer


def test_an_endless_reply_is_read_only_so_far(receiver):
    receiver.answer = endless(b"HTTP/1.1 200 OK\r\n\r\n")
    status, received = run(lambda post: post(receiver.url))
    assert status == Reply(received).status == 200 and len(received) < 8 * MAX_REPLY_BYTES
    receiver.answer = endless(b"HTTP/1.1 200 OK\r\nheader: ")
    with pytest.raises(HttpError, match="headers are over"):
        statuses(receiver.url, 1)


def test_a_trickling_reply_is_cancelled_with_its_connection_and_holds_up_no_other(receiver):
    def answer(request):
        if request.path == "/fast":
            return reply(200)
        request.connection.sendall(b"HTTP/1.1 200 OK\r\ncontent-length: 100000\r\n\r\n")
        while request.connection.send(b"x"):
            time.sleep(0.01)
        return None

    async def work(post):
        slow = asyncio.create_task(post(receiver.url))
        await until(lambda: receiver.requests)
        assert (await post(f"{receiver.url}/fast"))[0] == 200
        assert not slow.done()
        slow.cancel()
        await until(lambda: receiver.open_connections() == 1)

    receiver.answer = answer
    run(work)


def test_a_server_that_answers_before_it_reads_still_gets_the_whole_body():
    body, received = b"x" * 16_000_000, []

    def serve(listener):
        with listener.accept()[0] as connection:
            start = connection.recv(100)
            connection.sendall(reply(202))
            first = start.partition(b"\r\n\r\n")[2]
            received.append(first + connection.makefile("rb").read(len(body) - len(first)))

    async def work(post):
        assert (await post(f"http://{HOST}:{listener.getsockname()[1]}", body))[0] == 202
        await until(lambda: received)

    with socket.create_server((HOST, 0)) as listener:
        threading.Thread(target=serve, args=[listener], daemon=True).start()
        run(work)
    assert len(received[0]) == len(body)


@pytest.mark.parametrize(("status", "outcome"), [(200, TimeoutError), (413, 413)])
def test_a_server_that_answers_and_never_reads_can_refuse_but_not_acknowledge(status, outcome):
    async def work(post):
        loop = asyncio.get_running_loop()
        posting = asyncio.create_task(post(f"http://{HOST}:{listener.getsockname()[1]}", b"x" * 16_000_000))
        with (await loop.sock_accept(listener))[0] as connection:
            await loop.sock_recv(connection, 1)
            connection.send(reply(status))
            try:
                return (await asyncio.wait_for(posting, 0.3 if status == 200 else 30))[0]
            except TimeoutError:
                return TimeoutError

    with socket.create_server((HOST, 0)) as listener:
        listener.setblocking(False)
        assert run(work) == outcome


def test_a_handshake_that_never_ends_is_unreachable():
    with (
        socket.create_server((HOST, 0)) as silent,
        pytest.raises(Unreachable, match=r"no answer within 0\.1 s"),
    ):
        run(lambda post: post(f"https://{HOST}:{silent.getsockname()[1]}"), connect_timeout=0.1)


def resolving(answer, work):
    async def patched(post):
        async def getaddrinfo(host, port, **_):
            addresses = answer() if host == "hooks.test" else [str(ip_address(host))]
            return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (address, port)) for address in addresses]

        asyncio.get_running_loop().getaddrinfo = getaddrinfo
        return await work(post)

    return patched


def test_a_name_that_does_not_resolve_is_unreachable():
    def fail():
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    with pytest.raises(Unreachable, match="not known"):
        run(resolving(fail, lambda post: post("http://hooks.test")))


def test_the_certificate_must_name_the_host(tmp_path):
    certificates = Certificates(tmp_path)
    with Receiver(certificates=certificates) as receiver, pytest.raises(Unreachable, match="mismatch"):
        work = resolving(lambda: [HOST], lambda post: post(f"https://hooks.test:{receiver.port}"))
        run(work, TlsOptions(ca_file=certificates.ca))


def test_the_next_address_is_tried_when_one_refuses(receiver):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.2", receiver.port))
        work = resolving(lambda: ["127.0.0.2", HOST], lambda post: post(f"http://hooks.test:{receiver.port}"))
        assert run(work)[0] == 200


def test_silent_addresses_are_not_waited_out(receiver):
    """A listener whose queue is full drops each SYN. The connect timeout is beyond the test's own."""
    silent = ["127.0.0.2", "127.0.0.3"]
    with ExitStack() as stack:
        for address in silent:
            stack.enter_context(socket.create_server((address, receiver.port), backlog=0))
            stack.enter_context(socket.create_connection((address, receiver.port)))
        url = f"http://hooks.test:{receiver.port}"
        work = resolving(lambda: [*silent, HOST], lambda post: asyncio.wait_for(post(url), 30))
        assert run(work, connect_timeout=1000)[0] == 200


def test_the_address_check_runs_before_any_connection(receiver):
    def refuse(address):
        raise PermissionError(f"{address} is private")

    with pytest.raises(Unreachable, match=f"{HOST} is private"):
        run(lambda post: post(receiver.url), check_address=refuse)
    assert not receiver.connections
    seen = []
    assert run(lambda post: post(receiver.url), check_address=seen.append)[0] == 200
    assert seen == [ip_address(HOST)]


def test_the_addresses_that_were_checked_are_the_ones_dialled_and_one_bad_one_refuses_all(receiver):
    def refuse(address):
        if address != ip_address(HOST):
            raise Unreachable("private")

    async def look_up(host):
        return next(answers)

    with socket.create_server(("127.0.0.2", receiver.port)) as inner:
        answers, url = iter([[HOST], [HOST, "127.0.0.2"]]), f"http://localhost:{receiver.port}"
        assert run(lambda post: post(url), check_address=refuse, look_up=look_up)[0] == 200
        with pytest.raises(Unreachable, match="private"):
            run(lambda post: post(url), check_address=refuse, look_up=look_up)
        assert select.select([inner], [], [], 0)[0] == [] and len(receiver.connections) == 1


def test_a_reply_timeout_ends_each_request_that_hangs(receiver):
    async def work(post):
        first = asyncio.create_task(post(receiver.url))
        await until(lambda: receiver.connections)
        return await asyncio.gather(first, post(receiver.url), return_exceptions=True)

    receiver.awake.clear()
    assert ["did not answer within" in str(error) for error in run(work, reply_timeout=0.2)] == [True] * 2


def test_idle_connections_are_bounded_across_origins():
    async def work(post):
        for receiver in receivers:
            await post(receiver.url)
        await until(lambda: [receiver.open_connections() for receiver in receivers] == [0, 0, 1, 1])

    with ExitStack() as stack:
        receivers = [stack.enter_context(Receiver()) for _ in range(4)]
        run(work, max_idle=2)


def test_an_idle_connection_is_closed_in_time(receiver):
    async def work(post):
        await post(receiver.url)
        await until(lambda: not receiver.open_connections())

    run(work, idle_seconds=0.02)


def test_a_url_names_its_origin_as_dns_and_http_need_it():
    assert Url.parse("https://Bücher.example:443/x").origin == Origin("https", "xn--bcher-kva.example", 443)
    assert Url.parse("https://u:p@Straße.example:81").origin.host == "xn--strae-oqa.example"
    assert Url.parse("http://my_service").origin.host == "my_service"
    assert Url.parse("http://[::1]:81").origin.authority == "[::1]:81"
