"""Private brokers on loopback. Import a fixture into a conftest to use it.

RabbitMQ, Redis and NATS are the real servers. Kafka is librdkafka's mock cluster, and AWS is moto.
"""

import importlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import trustme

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


def need_program(name, *folders):
    path = os.pathsep.join([*folders, os.environ["PATH"], "/usr/sbin"])
    return shutil.which(name, path=path) or missing(f"{name} is not installed")


def free_port():
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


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
        while Server.is_ready(self):  # a child of the process may be the one that listens
            time.sleep(0.01)

    def freeze(self):
        os.killpg(self.process.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)

    def thaw(self):
        os.killpg(self.process.pid, signal.SIGCONT)

    def close(self):
        if self.process and self.process.returncode is None:
            with suppress(ProcessLookupError), self.process:
                os.killpg(self.process.pid, signal.SIGKILL)


class RabbitMQServer(Server):
    def __init__(self, folder):
        need_module("pika")
        # Debian's own wrappers change to another user, who cannot enter the folder.
        super().__init__(folder, [need_program("rabbitmq-server", "/usr/lib/rabbitmq/bin")])
        self.tls_port, self.certificates = free_port(), Certificates(folder)
        self.url = f"amqp://relay:{URL_PASSWORD}@{HOST}:{self.port}/"
        self.tls_url = f"amqps://relay:{URL_PASSWORD}@{HOST}:{self.tls_port}/"
        epmd_port = free_port()
        self.epmd = Server(folder, [need_program("epmd"), "-address", HOST, "-port", epmd_port], epmd_port)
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
        program = need_program("rabbitmqctl", "/usr/lib/rabbitmq/bin")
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
            *(need_program("redis-server"), "--bind", HOST, "--port", self.port, "--requirepass", PASSWORD),
            *("--appendonly", "yes", "--save", "", "--proto-max-bulk-len", SIZE_LIMIT),
            *("--tls-port", self.tls_port, "--tls-auth-clients", "no"),
            *("--tls-cert-file", self.certificates.cert, "--tls-key-file", self.certificates.key),
        ]

    def is_ready(self):
        return "Ready to accept connections" in self.log.read_text()


class NatsServer(Server):
    """Its user may publish to anything but `forbidden.>`."""

    def __init__(self, folder, tls=False):
        need_module("nats")
        super().__init__(folder, [need_program("nats-server"), "-c", "nats.conf"])
        self.certificates = certificates = Certificates(folder)
        self.url = f"{'natss' if tls else 'nats'}://relay:{URL_PASSWORD}@{HOST}:{self.port}"
        user = f'{{user: relay, password: "{PASSWORD}", permissions: {{publish: {{deny: "forbidden.>"}}}}}}'
        (folder / "nats.conf").write_text(
            f'listen: "{HOST}:{self.port}"\njetstream {{store_dir: "{folder}"}}\n'
            f"authorization {{users: [{user}]}}\n"
            + (f'tls {{cert_file: "{certificates.cert}", key_file: "{certificates.key}"}}\n' if tls else "")
        )

    def is_ready(self):
        return "Server is ready" in self.log.read_text()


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
def kafka(tmp_path_factory):
    with KafkaMock(tmp_path_factory.mktemp("kafka")) as server:
        yield server


@pytest.fixture(scope="session")
def moto(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, Moto(tmp_path_factory.mktemp("moto")) as server:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        yield server
