"""Private brokers on loopback. Import a fixture into a conftest to use it.

RabbitMQ, Redis, NATS and Mosquitto are the real servers. Kafka is librdkafka's mock cluster, and AWS is moto.
"""

import importlib
import os
import random
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import trustme

from tests.support.validators import ROOT, go_without, validator
from tests.support.waiting import wait_until

HOST = "127.0.0.1"
PASSWORD = "p@ss/w0rd"
URL_PASSWORD = "p%40ss%2Fw0rd"
SIZE_LIMIT = 1024 * 1024
AWS_SETTINGS = {"region": "eu-west-1", "access_key_id": "testing", "secret_access_key": "not-a-real-key"}


def missing(reason):
    if os.environ.get("CI", "").lower() == "true":
        pytest.fail(f"{reason}, and CI must run every test", pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def need_module(name):
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        missing(f"the Python package {name} is not installed")


def rabbitmq_program(name):
    """Not Debian's wrapper, which changes to another user, who cannot enter a test's folder."""
    return Path(validator("rabbitmq-defaults")).with_name(name)


def nats_program():
    """2.10 or later, which `install-nats` fetches where the system has an older one."""
    fetched = ROOT / ".validators_cache/nats/usr/sbin/nats-server"
    is_usable = fetched.exists() and "RELAY_TEST_PROGRAMS" not in os.environ
    program = fetched if is_usable else validator("nats-server")
    version = re.search(r"v(\d+)\.(\d+)", subprocess.check_output([program, "--version"], text=True))
    if tuple(map(int, version.groups())) < (2, 10):
        go_without("nats-server is older than 2.10: run tests/support/install-nats")
    return program


_reservations = []


def free_port():
    """One that stays free while its server is stopped.

    It lies below those that the system hands out, and holding its UDP twin keeps other test processes off it.
    """
    for port in random.SystemRandom().sample(range(11_000, 25_000), 500):
        twin = socket.socket(type=socket.SOCK_DGRAM)
        try:
            twin.bind((HOST, port))
            with socket.socket() as probe:
                probe.bind((HOST, port))
        except OSError:
            twin.close()
        else:
            _reservations.append(twin)
            return port
    raise AssertionError("no port is free")


class Certificates:
    """A private authority, with one certificate that serves both a server and a client."""

    def __init__(self, folder):
        authority = trustme.CA()
        issued = authority.issue_cert(HOST, "localhost")
        self.ca, self.cert, self.key = (folder / f"{name}.pem" for name in ("ca", "cert", "key"))
        authority.cert_pem.write_to_path(self.ca)
        issued.cert_chain_pems[0].write_to_path(self.cert)
        issued.private_key_pem.write_to_path(self.key)


class Server:
    """A process group that can be killed, frozen and started again at the same port."""

    def __init__(self, folder, command=None, port=None, env=None):
        self.folder, self.command, self.port, self.env = folder, command, port or free_port(), env or {}
        self.process = None

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_):
        self.close()

    def start(self):
        self.spawn()
        deadline = time.monotonic() + 90
        while not self.is_ready():
            assert self.process.poll() is None and time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.02)

    def spawn(self, **streams):
        self.log = self.folder / f"{self.port}.log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                list(map(str, self.command)),
                cwd=self.folder,
                env={**os.environ, **self.env},
                start_new_session=True,
                **{"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, **streams},
            )

    def is_ready(self):
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self.port)) == 0

    def stop(self):
        self.close()
        wait_until(lambda: not Server.is_ready(self))  # a child of the process may be the one that listens

    def freeze(self):
        os.killpg(self.process.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)

    def thaw(self):
        os.killpg(self.process.pid, signal.SIGCONT)

    def reload(self, words):
        """Has it read its settings again, and waits until its log says so in these words."""
        before = self.log.read_text().count(words)
        self.process.send_signal(signal.SIGHUP)
        wait_until(lambda: self.log.read_text().count(words) > before, explain=self.log.read_text)

    def close(self):
        if self.process and self.process.returncode is None:
            with suppress(ProcessLookupError), self.process:
                os.killpg(self.process.pid, signal.SIGKILL)


class RabbitMQServer(Server):
    def __init__(self, folder):
        need_module("pika")
        super().__init__(folder, [rabbitmq_program("rabbitmq-server")])
        self.tls_port, self.certificates = free_port(), Certificates(folder)
        self.url = f"amqp://relay:{URL_PASSWORD}@{HOST}:{self.port}/"
        self.tls_url = f"amqps://relay:{URL_PASSWORD}@{HOST}:{self.tls_port}/"
        epmd_port = free_port()
        self.epmd = Server(folder, [validator("epmd"), "-address", HOST, "-port", epmd_port], epmd_port)
        (folder / "plugins").write_text("[].")
        (folder / "rabbitmq.conf").write_text(
            f"listeners.tcp.1 = {HOST}:{self.port}\nlisteners.ssl.1 = {HOST}:{self.tls_port}\n"
            f"ssl_options.certfile = {self.certificates.cert}\n"
            f"ssl_options.keyfile = {self.certificates.key}\n"
            f"default_user = relay\ndefault_pass = {PASSWORD}\nmax_message_size = {SIZE_LIMIT}\n"
        )
        loopback = "-kernel inet_dist_use_interface {127,0,0,1}"
        self.env = {
            "HOME": str(folder),
            "ERL_EPMD_ADDRESS": HOST,
            "ERL_EPMD_PORT": str(epmd_port),
            "RABBITMQ_NODENAME": "test@localhost",
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_CONFIG_FILE": str(folder / "rabbitmq.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(folder / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(folder / "data"),
            "RABBITMQ_LOG_BASE": str(folder),
            "RABBITMQ_LOGS": "-",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": f"+sbwt none +sbwtdcpu none +sbwtdio none {loopback}",
            "RABBITMQ_CTL_ERL_ARGS": loopback,
        }

    def __enter__(self):
        self.epmd.start()
        return super().__enter__()

    def __exit__(self, *_):
        self.close()
        self.epmd.close()

    def is_ready(self):
        return "Server startup complete" in self.log.read_text()

    def control(self, *arguments):
        program = rabbitmq_program("rabbitmqctl")
        subprocess.run([program, *arguments], env={**os.environ, **self.env}, check=True, capture_output=True)


class RedisServer(Server):
    def __init__(self, folder):
        need_module("redis")
        need_module("hiredis")
        super().__init__(folder)
        self.tls_port, self.certificates = free_port(), Certificates(folder)
        self.url = f"redis://:{URL_PASSWORD}@{HOST}:{self.port}"
        self.tls_url = f"rediss://:{URL_PASSWORD}@{HOST}:{self.tls_port}"
        self.command = [
            *(validator("redis-server"), "--bind", HOST, "--port", self.port, "--requirepass", PASSWORD),
            *("--appendonly", "yes", "--save", "", "--proto-max-bulk-len", SIZE_LIMIT),
            *("--tls-port", self.tls_port, "--tls-auth-clients", "no"),
            *("--tls-cert-file", self.certificates.cert, "--tls-key-file", self.certificates.key),
        ]

    def is_ready(self):
        return "Ready to accept connections" in self.log.read_text()


class NatsServer(Server):
    """Its user may publish to anything but `forbidden.>`."""

    def __init__(self, folder, tls=False, more=""):
        need_module("nats")
        super().__init__(folder, [nats_program(), "-c", "nats.conf"])
        self.certificates = certificates = Certificates(folder)
        self.url = f"{'natss' if tls else 'nats'}://relay:{URL_PASSWORD}@{HOST}:{self.port}"
        self._settings = f'listen: "{HOST}:{self.port}"\njetstream {{store_dir: "{folder}"}}\n{more}\n' + (
            f'tls {{cert_file: "{certificates.cert}", key_file: "{certificates.key}"}}\n' if tls else ""
        )
        self.configure()

    def configure(self, no_subscribing_to="denied.>"):
        rights = f'{{publish: {{deny: "forbidden.>"}}, subscribe: {{deny: "{no_subscribing_to}"}}}}'
        users = f'authorization {{users: [{{user: relay, password: "{PASSWORD}", permissions: {rights}}}]}}'
        (self.folder / "nats.conf").write_text(
            self._settings + ("" if "operator" in self._settings else users)
        )
        if self.process:
            self.reload("Reloaded server configuration")

    def is_ready(self):
        return "Server is ready" in self.log.read_text()


class Mosquitto(Server):
    """The user `relay` may publish to anything but `forbidden/#`. `reader` is for the tests."""

    def __init__(self, folder, more=""):
        need_module("paho.mqtt")
        super().__init__(folder, [validator("mosquitto"), "-c", "mosquitto.conf"])
        self.tls_port, self.certificates = free_port(), Certificates(folder)
        self.url = f"mqtt://relay:{URL_PASSWORD}@{HOST}:{self.port}"
        self.tls_url = f"mqtts://relay:{URL_PASSWORD}@{HOST}:{self.tls_port}"
        (folder / "passwords").write_text(f"relay:{PASSWORD}\nreader:{PASSWORD}\n")
        subprocess.run([validator("mosquitto_passwd"), "-U", folder / "passwords"], check=True)
        (folder / "mosquitto.conf").write_text(
            "user root\n"  # or as root it would change to a user who cannot enter the folder
            f"password_file passwords\nacl_file rights\nmax_packet_size {SIZE_LIMIT}\n"
            "max_queued_messages 99999\n"
            f"set_tcp_nodelay true\nlistener {self.port} {HOST}\nlistener {self.tls_port} {HOST}\n"
            f"certfile {self.certificates.cert}\nkeyfile {self.certificates.key}\n{more}\n"
        )
        self.forbid("forbidden/#")

    def forbid(self, topics):
        rights = f"user reader\ntopic readwrite #\nuser relay\ntopic deny {topics}\ntopic readwrite #\n"
        (self.folder / "rights").write_text(rights)
        if self.process:
            self.reload("Reloading config")

    def is_ready(self):
        return " running" in self.log.read_text()


class KafkaMock(Server):
    """One broker. It keeps its records while stopped, and creates any topic that is asked for."""

    def __init__(self, folder):
        need_module("confluent_kafka")
        super().__init__(folder, [sys.executable, Path(__file__).with_name("kafka_mock.py")])

    def start(self):
        if self.process:
            self.control("up")
            return
        self.spawn(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.address = self.process.stdout.readline().strip()
        assert self.address, self.log.read_text()
        self.url, self.port = f"kafka://{self.address}", int(self.address.rpartition(":")[2])

    def stop(self):
        self.control("down")

    def control(self, *words):
        """The commands are in kafka_mock.py."""
        print(*words, file=self.process.stdin, flush=True)
        assert self.process.stdout.readline() == "done\n", self.log.read_text()


class AwsFront(ThreadingHTTPServer):
    """Passes requests on to moto, but answers those that send messages with `error` while that is set."""

    daemon_threads = True
    request_queue_size = 128
    error = None

    def __init__(self, moto_port):
        super().__init__((HOST, 0), _Passing)
        self.moto_port, self.url = moto_port, f"http://{HOST}:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Passing(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        is_sns = body.startswith(b"Action=PublishBatch")
        if (code := self.server.error) and (
            is_sns or re.search("Send|Put", self.headers["x-amz-target"] or "")
        ):
            xml = f"<ErrorResponse><Error><Code>{code}</Code><Message>no</Message></Error></ErrorResponse>"
            status, answer = 400, (xml if is_sns else f'{{"__type": "{code}", "message": "no"}}').encode()
        else:
            with closing(HTTPConnection(HOST, self.server.moto_port, timeout=60)) as moto:
                moto.request("POST", self.path, body, dict(self.headers))
                reply = moto.getresponse()
                status, answer = reply.status, reply.read()
        self.send_response(status)
        self.send_header("content-length", len(answer))
        self.end_headers()
        self.wfile.write(answer)

    def log_message(self, *_):
        pass


class Moto(Server):
    """It forgets everything when stopped."""

    def __init__(self, folder):
        need_module("boto3")
        need_module("flask")
        super().__init__(folder, env={"AWS_EC2_METADATA_DISABLED": "true"})
        self.url = f"http://{HOST}:{self.port}"
        self.settings = {**AWS_SETTINGS, "endpoint_url": self.url}
        self.command = [sys.executable, "-m", "moto.server", "-H", HOST, "-p", self.port]

    def client(self, service):
        keys = AWS_SETTINGS["access_key_id"], AWS_SETTINGS["secret_access_key"]
        session = need_module("boto3").Session(*keys, region_name=AWS_SETTINGS["region"])
        return session.client(service, endpoint_url=self.url)


@pytest.fixture(scope="session")
def rabbitmq(tmp_path_factory):
    with RabbitMQServer(tmp_path_factory.mktemp("rabbitmq")) as server:
        yield server


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(scope="session")
def nats_server(tmp_path_factory):
    with NatsServer(tmp_path_factory.mktemp("nats")) as server:
        yield server


@pytest.fixture(scope="session")
def mosquitto(tmp_path_factory):
    with Mosquitto(tmp_path_factory.mktemp("mosquitto")) as server:
        yield server


@pytest.fixture(scope="session")
def kafka(tmp_path_factory):
    with KafkaMock(tmp_path_factory.mktemp("kafka")) as server:
        yield server


@pytest.fixture(scope="session")
def moto(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, Moto(tmp_path_factory.mktemp("moto")) as server:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        with AwsFront(server.port) as server.front:
            yield server
            server.front.shutdown()
