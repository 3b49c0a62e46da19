"""The database's address, as the settings have it at the moment of connecting."""

from typing import Self

import pool


class Address(str):
    """A URL that remembers where it came from, so that each new connection gets today's credentials."""

    _setting: str
    password_from: str | None
    """A function that returns the password, as `module:function`."""

    def __new__(cls, setting: str, password_from: str | None = None) -> Self:
        address = super().__new__(cls, setting)
        address._setting, address.password_from = setting, password_from
        return address

    def __repr__(self) -> str:
        return repr(self._setting)  # which masks it

    def current(self) -> str:
        return pool.current(self._setting)
