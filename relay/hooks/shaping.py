"""Changes messages on their way to a destination, which then signs and batches them as usual."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from relay.destination import Destination
from relay.errors import Interrupted
from relay.hooks.draft import Draft
from relay.message import Message

Transform = Callable[[Draft], Any]


@dataclass(frozen=True)
class HeaderFilter:
    """Patterns over the names of a message's own headers, in any letter case."""

    keep_headers: tuple[str, ...] | None = None
    drop_headers: tuple[str, ...] = ()

    def passes(self, name: str) -> bool:
        def matches(patterns: Sequence[str]) -> bool:
            return any(fnmatchcase(name.lower(), pattern.lower()) for pattern in patterns)

        return (self.keep_headers is None or matches(self.keep_headers)) and not matches(self.drop_headers)


class Shaped(Destination):
    def __init__(
        self,
        inner: Destination,
        transforms: Sequence[Transform],
        headers: HeaderFilter,
        *,
        is_addressed: bool = False,
    ) -> None:
        """`is_addressed` is for the copies that go to endpoints. Their key and `tenant` name the receiver,
        which no transform may change, and the header `relay-key` has the message's own key.
        """
        super().__init__(inner.name, inner.route, inner.options)
        for trait in ("batch_size", "keeps_order", "reports_early", "fails_as_a_whole"):
            setattr(self, trait, getattr(inner, trait))
        self._inner, self._transforms, self._headers = inner, transforms, headers
        self._is_addressed = is_addressed
        self._originals: dict[Message, Message] = {}
        inner.report = self._report

    async def send(self, message: Message) -> object:
        shaped = await self._shape(message)
        return None if shaped is None else await self._inner.send(shaped)

    async def send_batch(self, messages: Sequence[Message]) -> Sequence[BaseException | None]:
        results: dict[Message, BaseException | None] = {}
        going: dict[Message, Message] = {}
        failed_keys = set()
        for message in messages:
            try:
                if message.key in failed_keys:  # it must not overtake the one that failed
                    raise Interrupted
                if shaped := await self._shape(message):
                    going[shaped] = message
            except Exception as error:
                results[message] = error
                if message.key is not None and self.route.ordered:
                    failed_keys.add(message.key)
        self._originals |= going
        try:
            sent = await self._inner.send_batch(list(going)) if going else []
        except Exception as error:
            sent = [error] * len(going)
        finally:
            for draft in going:
                del self._originals[draft]
        results.update(zip(going.values(), sent, strict=True))
        return [results.get(message) for message in messages]

    async def close(self) -> None:
        await self._inner.close()

    def _report(self, shaped: Message, result: BaseException | None) -> None:
        if original := self._originals.get(shaped):
            self.report(original, result)

    async def _shape(self, message: Message) -> Message | None:
        draft = Draft.of(message)
        if self._is_addressed:
            draft.key, draft.headers = draft.headers.get("relay-key"), _without_address(draft.headers)
        for transform in self._transforms:
            changed = transform(draft)
            if (changed := await changed if inspect.isawaitable(changed) else changed) is None:
                return None
            draft = _checked(changed, message, transform)
        draft.headers = {name: value for name, value in draft.headers.items() if self._headers.passes(name)}
        if self._is_addressed:
            own_key = {} if draft.key is None else {"relay-key": draft.key}
            draft.key = message.key
            draft.headers = _without_address(draft.headers) | own_key
            draft.headers |= {"tenant": message.headers["tenant"]} if "tenant" in message.headers else {}
        return draft


def _without_address(headers: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if name not in ("tenant", "relay-key")}


def _checked(changed: object, original: Message, transform: Transform) -> Draft:
    """Whatever a destination could choke on is refused here, where it fails no other message."""
    who = f"The transform {getattr(transform, '__name__', transform)}"
    if not isinstance(changed, Message):
        raise TypeError(
            f"{who} returned a {type(changed).__name__}. Return the message, or message.replace(payload=...)."
        )
    changed = changed.finished() if isinstance(changed, Draft) else changed
    texts = [changed.topic, changed.key or "", *changed.headers, *changed.headers.values()]
    if not (changed.topic and isinstance(changed.body, bytes) and all(isinstance(t, str) for t in texts)):
        raise TypeError(f"{who} must leave a topic, and only text in the topic, the key and the headers.")
    "".join(texts).encode()  # raises for a lone surrogate
    draft = Draft.of(original)  # its id and its times are not the transform's to change
    draft.topic, draft.key, draft.headers = changed.topic, changed.key, changed.headers
    draft.body, draft.binary = changed.body, changed.binary
    return draft
