"""What the catalog says of a table that is to be captured."""

import re
from dataclasses import dataclass
from typing import NamedTuple, Self

import psycopg
from psycopg.sql import Identifier

from relay.errors import RelayError
from relay.store.sql_files import statement

_ADDRESS = re.compile(r'\w+:(?://)?(?:"?([^".\0]+)"?\.)?"?([^"./\0]+)"?')


class TableName(NamedTuple):
    """As the settings have it."""

    schema: str | None
    name: str

    @classmethod
    def parse(cls, address: str, kind: str) -> Self:
        if not (address.isprintable() and (match := _ADDRESS.fullmatch(address))):
            raise ValueError(f'from must look like "{kind}:NAME" or "{kind}:SCHEMA.NAME"')
        return cls(*match.groups())

    def __str__(self) -> str:
        return ".".join(filter(None, self))


class Column(NamedTuple):
    name: str
    payload_form: str
    is_numbered: bool


@dataclass(frozen=True)
class Table:
    source: str
    columns: dict[str, Column]
    oid: int
    sql: str
    """Its name, qualified and quoted."""
    owner: str
    is_relays_own: bool
    rights: list[str]
    hides_rows: bool
    primary_key: list[str]
    referenced_by: str | None
    has_commit_times: bool
    role: str
    heir: str | None

    @classmethod
    def find(cls, conn: psycopg.Connection, schema: str, source: str, name: TableName) -> Self:
        found = conn.execute(statement("describe_table", schema), name).fetchone()
        if not found:
            raise RelayError(f"sources.{source}: the relay's database has no table {name}. Check `from`.")
        columns = map(Column._make, conn.execute(statement("describe_columns", schema), [found[0]]))
        table = cls(source, {column.name: column for column in columns}, *found)
        if table.is_relays_own:
            raise RelayError(
                f"sources.{source}: {table.sql} is in the relay's own schema. Name a table of the app's."
            )
        if table.heir:
            raise RelayError(
                f"sources.{source}: {table.heir} inherits from {table.sql}, and no trigger on that sees its "
                "rows. Capture a table that has no children, or use PARTITION BY."
            )
        return table

    def column(self, name: str, setting: str) -> Column:
        if column := self.columns.get(name) or self.columns.get(name.lower()):
            return column
        raise RelayError(
            f"sources.{self.source}.{setting} needs the column {name}, and {self.sql} has only "
            f"{', '.join(self.columns)}. Set {setting} to fit the table."
        )

    def require(self, *rights: str) -> None:
        """Raises unless this role has the rights, over every row if it is to read them."""
        if self.hides_rows and "SELECT" in rights:
            raise RelayError(
                f"sources.{self.source}: row-level security hides rows of {self.sql} from {self.role}. "
                "Run this as the table's owner, or as a role with BYPASSRLS."
            )
        if lacking := [right for right in rights if right not in self.rights]:
            raise RelayError(
                f"sources.{self.source} needs rights. "
                f"Run: GRANT {', '.join(lacking)} ON {self.sql} TO {self.role}"
            )


def quoted(name: str) -> str:
    return Identifier(name).as_string()
