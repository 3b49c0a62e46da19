from tests.support.customers import customers  # noqa: F401
