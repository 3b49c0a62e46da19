import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import relay
from relay.demo.receiver import warehouse
from relay.demo.shop import Audit, audit
from tests.support.waiting import wait_until

VERDICTS = [
    "1,200 of 1,200 messages reached the handler.",
    "1,200 of 1,200 messages reached the webhook.",
    "No orders had their steps arrive out of order.",
    "None of 60 rolled-back messages arrived.",
    "Everything arrived, in order.",
]


class Demo:
    """Runs in a folder of its own, which is also its TMPDIR and so marks every process that it starts."""

    def __init__(self, folder):
        self.folder = folder
        self.process = None

    def start(self, python=sys.executable, environment=(), **options):
        self.process = subprocess.Popen(
            [python, "-m", "relay", "demo"],
            cwd=self.folder,
            env=os.environ | {"TMPDIR": str(self.folder)} | dict(environment),
            start_new_session=True,
            **{"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options,
        )
        return self.process

    def read_until(self, words):
        assert any(words in line for line in self.process.stdout), f"It ended without saying {words!r}."

    def processes(self):
        found = psutil.process_iter(["environ", "cwd"])
        # PostgreSQL overwrites its environment, but works in its data folder.
        places = {p: [(p.info["environ"] or {}).get("TMPDIR"), p.info["cwd"]] for p in found}
        return [
            p for p, at in places.items() if any(Path(path or "").is_relative_to(self.folder) for path in at)
        ]

    def leftovers(self):
        return [*self.processes(), *self.folder.glob("relay-*")]


@pytest.fixture
def demo():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a short path that any user can reach
        Path(folder).chmod(0o755)
        demo = Demo(Path(folder).resolve())
        yield demo
        if demo.process:
            with demo.process:
                demo.process.terminate()


def read_terminal(terminal):
    output = b""
    with suppress(OSError), os.fdopen(terminal, "rb", buffering=0) as screen:
        while chunk := screen.read(65536):
            output += chunk
    return output.decode()


def test_piped_it_tells_the_whole_story_and_ignores_the_callers_settings(demo, db, database_url):
    (demo.folder / "relay.toml").write_text("this is not TOML")
    (demo.folder / ".env").write_text("RELAY_WORKERS=none\n")
    callers = {
        "DATABASE_URL": database_url,
        "RELAY_DATABASE_URL": database_url,
        "RELAY_SCHEMA": "elsewhere",
        "RELAY_APP": "missing:app",
        "RELAY_CONFIG": "relay.toml",
        "RELAY_ROUTES__WAREHOUSE__TO": "stdout:",
        "PGOPTIONS": "-c default_transaction_read_only=on",
    }
    output, _ = demo.start(environment=callers).communicate()

    assert demo.process.returncode == 0, output
    story = ["Killed worker", "saw it die", "took its place", "hangs", "found it stuck", "in write_ledger"]
    assert re.search(".*".join(map(re.escape, [*story, "took its place", *VERDICTS])), output, re.S), output
    assert "retried" in output
    assert output.isascii() and "\x1b" not in output and "\r" not in output
    assert demo.leftovers() == []
    assert demo.folder.stat().st_mode & 0o777 == 0o755
    assert db.execute("SELECT to_regclass('orders'), count(*) FROM relay.route").fetchone() == (None, 0)


def anyone_can_reach(path):
    path = Path(path).resolve()
    return all(part.stat().st_mode & 0o001 for part in (path, *path.parents))


def as_an_ordinary_user(folder):
    """Options for `Demo.start`. Root's own Python often lies under /root, where nobody else gets in."""
    if os.geteuid() != 0:
        return {}
    name, packages = "python{}.{}".format(*sys.version_info), sysconfig.get_path("purelib")
    pythons = [path for path in (sys.executable, shutil.which(name, path=os.defpath)) if path]
    python = next(filter(anyone_can_reach, pythons), None)
    if not (python and anyone_can_reach(packages) and anyone_can_reach(relay.__path__[0])):
        pytest.skip("the user nobody cannot reach a Python of this version, the packages or the checkout")
    subprocess.run([python, "-m", "venv", "--without-pip", folder / "venv"], check=True, umask=0o022)
    link = folder / "venv/lib" / name / "site-packages/project.pth"
    link.write_text(f"import site; site.addsitedir({packages!r})")
    link.chmod(0o644)
    shutil.chown(folder, "nobody")
    return {"python": folder / "venv/bin/python", "user": "nobody", "group": 65534, "extra_groups": []}


def test_an_ordinary_user_sees_live_progress_on_a_terminal(demo):
    user = as_an_ordinary_user(demo.folder)
    terminal, device = pty.openpty()
    screen = {"TERM": "xterm", "COLUMNS": "100", "PYTHONUTF8": "1", "NO_COLOR": "", "HOME": str(demo.folder)}
    process = demo.start(environment=screen, stdout=device, **user)
    os.close(device)
    assert psutil.Process(process.pid).uids().effective != 0
    output = read_terminal(terminal)

    text = re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", output)
    assert process.wait() == 0, text[-3000:]
    assert all(verdict in text for verdict in VERDICTS)
    assert len(set(re.findall(r"At the handler +[━─]+ +([\d,]+)/1,200", text))) > 10
    assert "hung" in text
    assert demo.leftovers() == []


@pytest.mark.parametrize("moment", ["A shop's orders", "hangs"])
def test_ctrl_c_leaves_nothing_behind_even_pressed_twice(demo, moment):
    process = demo.start()
    demo.read_until(moment)
    wait_until(lambda: list(demo.folder.glob("relay-*/data/PG_VERSION")))
    assert len(demo.processes()) > 2
    os.killpg(process.pid, signal.SIGINT)
    time.sleep(0.02)  # two presses, not one
    os.killpg(process.pid, signal.SIGINT)
    output = process.stdout.read()

    assert process.wait() == 130
    assert "Nothing is left running" in output and "Traceback" not in output
    assert demo.leftovers() == []


def test_a_killed_demo_leaves_nothing_behind(demo):
    process = demo.start()
    demo.read_until("relay run is up")
    assert len(demo.processes()) > 5
    process.kill()
    wait_until(lambda: not demo.leftovers(), explain=demo.leftovers)


def test_the_audit_finds_a_loss_a_wrong_order_and_a_message_that_was_never_committed():
    placed, paid, other = (1, "placed"), (1, "paid"), (2, "placed")
    committed = [placed, paid, other]
    assert audit(committed, [other, placed, paid, placed]) == Audit(3, 0, 0, 0, repeats=1)
    assert audit(committed, [placed, paid]).missing == 1
    assert audit(committed, [paid, placed, paid, other]).out_of_order == 1
    assert audit(committed, [*committed, (-1, "placed")]).never_committed == 1


def test_the_warehouse_refuses_a_wrong_signature():
    with warehouse() as receiver:
        assert receiver.receive("id", "1", "v1,AAAA", b'{"order": 1, "step": "placed"}') == 401
        assert receiver.arrivals == []
