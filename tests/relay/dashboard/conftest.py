from tests.relay.admin.conftest import admin, cli, stage  # noqa: F401
