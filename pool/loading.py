"""Finding a host by its import path, which is how each child gets a fresh copy."""

import importlib
import runpy
import sys
import types
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path

from pool.errors import StartError, describe
from pool.plan import Address, HasPlan, Plan
from pool.settings import files


@dataclass(frozen=True)
class Recipe:
    """What another process needs to make the same host."""

    address: Address
    config: Path | None
    overrides: Mapping[str, object]
    piped: Mapping[Path, bytes]

    @classmethod
    def of(cls, plan: Plan) -> "Recipe":
        return cls(locate(plan), plan.config, plan.overrides, files.piped)

    def follow(self, worker: str) -> Plan:
        files.piped.update(self.piped)
        plan = load(self.address)
        plan.configure(self.config, self.overrides)
        plan.configure_logs(worker)
        refuse_green_threads()
        plan.check(quiet=True)
        return plan


def parse_address(path: str) -> Address:
    """Also lets modules in the working folder be imported."""
    module, _, attribute = path.partition(":")
    module = module.removesuffix(".py").removeprefix("./").replace("/", ".")
    if not attribute.isidentifier() or not all(module.split(".")):
        raise StartError(f"{path!r} is not an app path. Write it as module:attribute, such as app:host.")
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    refuse_shadows()
    return Address(module, attribute)


def load(address: Address) -> Plan:
    name, attribute = address.module, address.attribute
    try:
        module = _run_main(name) if address.main else importlib.import_module(name)
        if not hasattr(module, attribute):
            raise StartError(f"{name} has no {attribute!r}. {_advice(address, module)}")
        found = getattr(module, attribute)
        if isinstance(found, types.FunctionType) or (isinstance(found, type) and issubclass(found, HasPlan)):
            file = getattr(module, "__file__", None)
            if isinstance(found := found(), HasPlan) and file:
                found._plan.app_folder = Path(file).parent  # not that of whichever script called us
    except StartError:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise StartError(f"There is no module {name!r} in {Path.cwd()} or installed.") from None
        raise StartError(f"{name} cannot be imported: {describe(error)}") from error
    if not isinstance(found, HasPlan):
        raise StartError(f"{name}:{attribute} is a {type(found).__name__}, not a host.")
    found._plan.address = address
    return found._plan


def _run_main(source: str) -> types.ModuleType:
    """Import the parent's main module under another name, so that its `__main__` block is skipped."""
    module = sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__mp_main__")
    if Path(source).is_absolute():
        module.__file__ = source
        exec(compile(Path(source).read_bytes(), source, "exec"), vars(module))
    else:
        vars(module).update(runpy.run_module(source, run_name="__mp_main__", alter_sys=True))
    return module


def _advice(address: Address, module: object) -> str:
    if address.main:
        return "Create the host above `if __name__ == '__main__':`, where workers can import it."
    hosts = [name for name, value in vars(module).items() if isinstance(value, HasPlan)]
    return f"Did you mean {address.module}:{hosts[0]}?" if hosts else "It defines no host."


def refuse_shadows(base: type[HasPlan] = HasPlan) -> None:
    """A child imports afresh, and would take a project's own `pool.py` for the package that hosts it."""
    name = base.__module__.partition(".")[0]
    ours = getattr(sys.modules.get(name), "__spec__", None)
    theirs = ours and ours.name == name and ours.origin and PathFinder.find_spec(name)
    if (
        ours
        and theirs
        and theirs.origin
        and Path(theirs.origin).resolve() != Path(str(ours.origin)).resolve()
    ):
        place = theirs.origin.removesuffix("__init__.py")
        raise StartError(
            f"{place} hides the package {name}, which the host needs. Rename it, or move it into a package."
        )
    for subclass in base.__subclasses__():
        refuse_shadows(subclass)


def refuse_green_threads() -> None:
    """With threads and selectors replaced, neither the event loop nor supervision can work."""
    gevent, eventlet = sys.modules.get("gevent.monkey"), sys.modules.get("eventlet.patcher")
    if gevent and any(map(gevent.is_module_patched, ("threading", "socket", "select"))):
        library = "gevent"
    elif eventlet and any(map(eventlet.is_monkey_patched, ("thread", "socket", "select"))):
        library = "eventlet"
    else:
        return
    raise StartError(
        f"Importing the app let {library} monkey-patch the standard library, which a host cannot run on. "
        "Patch only in the web server's own entry point, such as wsgi.py."
    )


def locate(plan: Plan) -> Address:
    """Where a child can import the host. The main module comes first, as it may have added services."""
    if plan.address:
        return plan.address
    modules = {"__main__": sys.modules["__main__"]} | dict(reversed(sys.modules.copy().items()))
    places = [
        (name, module, attribute)
        for name, module in modules.items()
        if type(module) is types.ModuleType and name != "__mp_main__"
        for attribute, value in list(vars(module).items())
        if value is plan.owner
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
