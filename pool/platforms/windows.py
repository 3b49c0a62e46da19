"""Running as a Windows service, through pywin32."""

import logging
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

from pool.errors import StartError
from pool.extras import how_to_install
from pool.lifetime import Event
from pool.redaction import redact


class Supervisor(Protocol):
    ready: Event
    stopping: Event

    def stop(self) -> None: ...


Supervise = Callable[[Callable[[Supervisor], object]], int]

_NOT_STARTED_AS_A_SERVICE = 1063
_SERVICE_SPECIFIC_ERROR = 1066
_WAIT_HINT_MS = 10_000


def run_if_service(name: str, supervise: Supervise) -> int:
    """Run under the service manager if it started this process, and as a console program otherwise."""
    try:
        import pywintypes
        import servicemanager
    except ImportError:
        return supervise(lambda _: None)
    exit_codes: list[int] = []
    servicemanager.Initialize(name, None)
    servicemanager.PrepareToHostSingle(_service_class(name, supervise, exit_codes.append))
    try:
        servicemanager.StartServiceCtrlDispatcher()  # type: ignore[no-untyped-call]
    except pywintypes.error as error:
        if error.winerror != _NOT_STARTED_AS_A_SERVICE:
            raise
        return supervise(lambda _: None)
    return exit_codes[0] if exit_codes else 1


def _service_class(name: str, supervise: Supervise, finished: Callable[[int], None]) -> type:
    import win32service
    import win32serviceutil

    class Service(win32serviceutil.ServiceFramework):
        _svc_name_ = name

        def __init__(self, arguments: Sequence[str]) -> None:
            super().__init__(arguments)
            self._stop_asked, self._done = threading.Event(), threading.Event()

        def SvcStop(self) -> None:
            self._stop_asked.set()

        SvcShutdown = SvcStop

        def SvcRun(self) -> None:
            log_errors_to_event_log()
            self._reporter = threading.Thread()
            exit_code = supervise(self._attach)
            self._done.set()
            if self._reporter.is_alive():
                self._reporter.join()
            finished(exit_code)
            if exit_code:
                self.ReportServiceStatus(
                    win32service.SERVICE_STOPPED, win32ExitCode=_SERVICE_SPECIFIC_ERROR, svcExitCode=exit_code
                )

        def _attach(self, supervisor: Supervisor) -> None:
            self._reporter = threading.Thread(target=self._report, args=(supervisor,), daemon=True)
            self._reporter.start()

        def _report(self, supervisor: Supervisor) -> None:
            """The manager gives up on a service that is pending and silent, so those states are repeated."""
            reported = None
            while not self._done.wait(0.2):
                if self._stop_asked.is_set():
                    supervisor.stop()
                state = win32service.SERVICE_START_PENDING
                if supervisor.stopping.is_set():
                    state = win32service.SERVICE_STOP_PENDING
                elif supervisor.ready.is_set():
                    state = win32service.SERVICE_RUNNING
                if not state == reported == win32service.SERVICE_RUNNING:
                    self.ReportServiceStatus(state, waitHint=_WAIT_HINT_MS)
                reported = state

    return Service


_IN_SERVICE = "POOL_WINDOWS_SERVICE"


def log_errors_to_event_log() -> None:
    """A service has no console. Its children learn that they belong to one from a variable."""
    import servicemanager

    class EventLog(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            servicemanager.LogErrorMsg(redact(self.format(record))[:30_000])

    os.environ[_IN_SERVICE] = "1"
    logging.getLogger().addHandler(EventLog(logging.ERROR))


def join_service() -> None:
    """In a child: log as the parent does, if that is a service."""
    if os.environ.get(_IN_SERVICE):
        log_errors_to_event_log()


def install_windows_service(name: str, arguments: Sequence[str], *, directory: Path) -> None:
    """Register `python *arguments`, run in `directory`, to start at boot and again after a failure."""
    win32service, win32serviceutil = _pywin32()
    # A service starts in System32, and pywin32's own launcher does not work in a virtual environment.
    command = ["-m", "pool.platforms.windows", str(directory.absolute()), *arguments]
    try:
        win32serviceutil.InstallService(
            None,
            name,
            name,
            startType=win32service.SERVICE_AUTO_START,
            exeName=sys.executable,
            exeArgs=subprocess.list2cmdline(command),
        )
        manager = win32service.OpenSCManager(None, None, win32service.SC_MANAGER_CONNECT)
        service = win32service.OpenService(manager, name, win32service.SERVICE_ALL_ACCESS)
        restart = [(win32service.SC_ACTION_RESTART, 2000)]
        actions = {"ResetPeriod": 86_400, "RebootMsg": None, "Command": None, "Actions": restart}
        win32service.ChangeServiceConfig2(service, win32service.SERVICE_CONFIG_FAILURE_ACTIONS, actions)
        win32service.ChangeServiceConfig2(service, win32service.SERVICE_CONFIG_FAILURE_ACTIONS_FLAG, True)
    except win32service.error as error:
        raise StartError(f"The service {name} cannot be installed: {error.strerror}") from None


def remove_windows_service(name: str) -> None:
    """Unregister a service. One that is running goes once it has stopped."""
    win32service, win32serviceutil = _pywin32()
    try:
        win32serviceutil.RemoveService(name)
    except win32service.error as error:
        raise StartError(f"The service {name} cannot be removed: {error.strerror}") from None


def _pywin32() -> tuple[Any, Any]:
    try:
        import win32service
        import win32serviceutil
    except ImportError:
        raise StartError(
            f"A Windows service needs Windows and pywin32. {how_to_install('windows')}"
        ) from None
    return win32service, win32serviceutil


def _launch(directory: str, target: str, *arguments: str) -> None:
    """`python -m MODULE ...` or `python SCRIPT ...`, from `directory`."""
    import runpy

    os.chdir(directory)
    sys.path.insert(0, directory)
    if target == "-m":
        sys.argv = list(arguments)
        runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = [target, *arguments]
        runpy.run_path(target, run_name="__main__")


if __name__ == "__main__":
    _launch(*sys.argv[1:])
