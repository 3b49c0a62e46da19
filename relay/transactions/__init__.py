"""Exactly-once effects: a handler's writes are committed together with the receipt of its message."""

from relay.transactions.connections import AsyncTransaction, Transaction

__all__ = ["AsyncTransaction", "Transaction"]
