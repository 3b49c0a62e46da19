"""The messages of one call of a handler, which may take several transactions to commit."""

from collections.abc import Collection

from relay.message import Message
from relay.worker.route_work import results_of


class Delivery:
    """When a batch handler fails some messages, all its writes are rolled back and the rest run again."""

    def __init__(self, given: Message | list[Message]) -> None:
        self.pending = given.copy() if isinstance(given, list) else [given]
        self._given = given
        self._failed: dict[Message, BaseException] = {}
        self._returned: object = None

    def skip(self, seqs: Collection[int]) -> None:
        """Leaves out those that have a receipt already."""
        if seqs:
            self.pending = [message for message in self.pending if message.seq not in seqs]

    @property
    def argument(self) -> Message | list[Message]:
        return self.pending.copy() if isinstance(self._given, list) else self._given

    def may_commit(self, returned: object) -> bool:
        """Takes what the handler returned."""
        if not isinstance(self._given, list):
            self._returned = returned
        elif returned is not None:
            results = zip(self.pending, results_of(self.pending, returned), strict=True)
            if failed := {message: error for message, error in results if error is not None}:
                self._failed |= failed
                self.pending = [message for message in self.pending if message not in failed]
                return False
        self.pending = []
        return True

    @property
    def result(self) -> object:
        if isinstance(self._given, list) and self._failed:
            return [self._failed.get(message) for message in self._given]
        return self._returned
