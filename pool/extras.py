"""How to install an optional part. Every error that asks for one says it in these words."""


def how_to_install(extra: str) -> str:
    # By path: the project is not on PyPI, where its name could fetch a stranger's package.
    return f"In a clone of outbox-relay, run: pip install '.[{extra}]'"
