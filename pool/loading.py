"""Finding a host by its import path, which is how each child gets a fresh copy."""

import importlib
import runpy
import sys
import traceback
import types
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pool.errors import StartError

if TYPE_CHECKING:
    from pool.host import Host


@dataclass(frozen=True)
class Address:
    module: str
    """A module's name or, when `main` is set, also the path of a script."""
    attribute: str
    main: bool = False

    def load(self) -> "Host":
        from pool.host import Host

        try:
            module = self._run_main() if self.main else importlib.import_module(self.module)
            if not hasattr(module, self.attribute):
                raise StartError(f"{self.module} has no {self.attribute!r}. {self._advice(module)}")
            found = getattr(module, self.attribute)
            if not isinstance(found, Host) and _makes_a_host(found):
                file = getattr(module, "__file__", None)
                if isinstance(found := found(), Host) and file:
                    found._app_folder = Path(file).parent  # not that of whichever script called us
        except StartError:
            raise
        except (Exception, SystemExit) as error:
            if isinstance(error, ModuleNotFoundError) and f"{self.module}.".startswith(f"{error.name}."):
                raise StartError(
                    f"There is no module {self.module!r} in {Path.cwd()} or installed."
                ) from None
            raise StartError(f"{self.module} cannot be imported: {describe(error)}") from error
        if not isinstance(found, Host):
            raise StartError(f"{self.module}:{self.attribute} is a {type(found).__name__}, not a host.")
        found._address = self
        return found

    def _run_main(self) -> types.ModuleType:
        """Import the parent's main module under another name, so that its `__main__` block is skipped."""
        module = sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__mp_main__")
        if Path(self.module).is_absolute():
            module.__file__ = self.module
            code = compile(Path(self.module).read_bytes(), self.module, "exec")
            exec(code, vars(module))
        else:
            vars(module).update(runpy.run_module(self.module, run_name="__mp_main__", alter_sys=True))
        return module

    def _advice(self, module: object) -> str:
        from pool.host import Host

        if self.main:
            return "Create the host above `if __name__ == '__main__':`, where workers can import it."
        hosts = [name for name, value in vars(module).items() if isinstance(value, Host)]
        return f"Did you mean {self.module}:{hosts[0]}?" if hosts else "It defines no host."


def _makes_a_host(found: object) -> bool:
    from pool.host import Host

    return isinstance(found, types.FunctionType) or (isinstance(found, type) and issubclass(found, Host))


def load(path: str) -> "Host":
    """The host at "module:attribute", or the one that a function or class there returns."""
    module, _, attribute = path.partition(":")
    module = module.removesuffix(".py").removeprefix("./").replace("/", ".")
    if not attribute.isidentifier() or not all(module.split(".")):
        raise StartError(f"{path!r} is not an app path. Write it as module:attribute, such as app:host.")
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    return Address(module, attribute).load()


def locate(host: "Host") -> Address:
    """Where a child can import `host`. The main module comes first, as it may have added services."""
    if host._address:
        return host._address
    modules = {"__main__": sys.modules["__main__"]} | dict(reversed(sys.modules.copy().items()))
    places = [
        (name, module, attribute)
        for name, module in modules.items()
        if type(module) is types.ModuleType and name != "__mp_main__"
        for attribute, value in list(vars(module).items())
        if value is host
    ]
    for name, module, attribute in places:
        if name != "__main__":
            return Address(name, attribute)
        source = module.__spec__.name if module.__spec__ else getattr(module, "__file__", None)
        if source and (module.__spec__ or Path(source).is_file()):
            return Address(source if module.__spec__ else str(Path(source).absolute()), attribute, main=True)
    raise StartError(
        "Workers cannot import this host. Assign it to a name at the top level of a module, "
        "or get it from pool.load('module:function')."
    )


def describe(error: BaseException) -> str:
    """One line: the error, and the innermost place in the app's own code that led to it."""
    if isinstance(error, StartError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    libraries = (str(Path(__file__).parent), str(Path(traceback.__file__).parent), "<")
    own = [f for f in frames if not f.filename.startswith(libraries) and "site-packages" not in f.filename]
    place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    return " ".join(f"{type(error).__name__}: {error}".split()).removesuffix(":") + place
