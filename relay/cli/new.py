import re
import shlex
from importlib import resources
from pathlib import Path
from sysconfig import get_python_version

import click

from pool import printable
from relay.cli.vendoring import write_wheel
from relay.errors import RelayError


@click.command("new")
@click.argument("folder", metavar="NAME", type=click.Path(path_type=Path))
def command(folder: Path) -> None:
    """Write a working project into the folder NAME: an app, settings, tests, a Procfile and a Dockerfile.

    Example: relay new shop
    """
    templates = {
        template.name.removeprefix("dot").removesuffix(".tmpl"): template.read_text(encoding="utf-8")
        for template in (resources.files("relay") / "templates").iterdir()
        if template.name.endswith(".tmpl")
    }
    try:
        if taken := sorted(name for name in (*templates, "vendor") if _is_taken(folder / name)):
            raise RelayError(f"{folder} already has {', '.join(taken)}. Choose another folder.")
        (folder / "vendor").mkdir(parents=True)
        wheel = write_wheel(folder / "vendor")
        values = {
            "wheel": wheel.name,
            "name": printable(folder.resolve().name),
            "python": get_python_version(),
        }
        for name, text in templates.items():
            filled = re.sub(r"\{\{(\w+)\}\}", lambda found: values[found[1]], text)
            (folder / name).write_text(filled, encoding="utf-8", newline="\n")
    except OSError as error:
        raise RelayError(f"Cannot write {error.filename or folder}: {error.strerror}.") from None
    click.echo(
        f"Wrote the project. Its README.md says how to run and deploy it. To try it:\n\n"
        f"    cd {printable(shlex.quote(str(folder)))}\n"
        "    python -m venv .venv && . .venv/bin/activate\n"
        "    pip install -r requirements.txt pytest\n"
        "    pytest"
    )


def _is_taken(path: Path) -> bool:
    return path.exists() or path.is_symlink()
