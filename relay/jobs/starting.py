"""Gives each attempt its Job. With `isolate` this runs in the attempt's own process."""

import asyncio
from concurrent.futures import Future
from functools import partial

from pool import Scopes, Stopping, is_async
from relay.jobs.job import Job, Place, current
from relay.jobs.link import Link
from relay.message import Message
from relay.routing.handlers import Deliver
from relay.store.database import Row

Waiting = list[tuple[Job, "asyncio.Future[None]"]]


def current_job(_: Message) -> Job:
    """The factory in a handler's scope. Asking for the message has any other scope refused at start."""
    return current.get()


class Reader:
    """An async handler cannot wait inside `job.checkpoint`, so those that start together are read first."""

    def __init__(self, route: str) -> None:
        self._route = route
        self._waiting: Waiting = []

    def read(self, job: Job, link: Link) -> "asyncio.Future[None]":
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._ask, link)
        self._waiting.append((job, done := loop.create_future()))
        return done

    def _ask(self, link: Link) -> None:
        waiting, self._waiting = self._waiting, []
        asked: Future[list[Row]] = link.submit("jobs_read", self._route, [j._message.seq for j, _ in waiting])
        asyncio.wrap_future(asked).add_done_callback(partial(self._answer, waiting))

    def _answer(self, waiting: Waiting, reply: "asyncio.Future[list[Row]]") -> None:
        error = asyncio.CancelledError() if reply.cancelled() else reply.exception()
        saved = {} if error else {seq: rest for seq, *rest in reply.result()}
        for job, done in waiting:
            if done.done():  # it timed out
                continue
            if error:
                done.set_exception(error)
            else:
                job._resume(*saved.get(job._message.seq, ()))
                done.set_result(None)


def with_job(route: str, in_transaction: bool, call: Deliver, scopes: Scopes) -> Deliver:
    reader = Reader(route)

    def begin(message: Message, link: Link, stopping: Stopping) -> Job:
        return Job(message, Place(route, link, stopping.is_set, in_transaction))

    def call_it(message: Message, link: Link, stopping: Stopping) -> object:
        token = current.set(begin(message, link, stopping))
        try:
            return call(message)
        finally:
            current.reset(token)

    async def await_it(message: Message, link: Link, stopping: Stopping) -> object:
        await reader.read(job := begin(message, link, stopping), link)
        token = current.set(job)
        try:
            return await call(message)
        finally:
            current.reset(token)

    return scopes.bind(await_it if is_async(call) else call_it, Message)
