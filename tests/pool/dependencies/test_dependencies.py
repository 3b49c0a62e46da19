import asyncio
import functools
import threading
from collections.abc import Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Annotated, NewType

import pytest

from pool.dependencies import Registry, Scopes
from pool.errors import DependencyError


class Message:
    pass


class Engine:
    pass


class Session:
    def __init__(self, engine: Engine):
        self.engine = engine


class Orders:
    def __init__(self, session: "Session"):
        self.session = session


@pytest.fixture
def registry():
    registry = Registry()
    registry.singleton(Engine)
    registry.scoped(Session)
    registry.transient(Orders)
    return registry


@pytest.fixture(params=["async", "plain"])
def run(request):
    """Runs `body(orders)` as an async handler on the loop, or as a plain one on a thread."""

    async def run(scopes, body):
        async def async_handler(message, orders: Orders):
            return body(orders)

        def plain_handler(message, orders: Orders):
            return body(orders)

        if request.param == "async":
            return await scopes.bind(async_handler, Message)(Message())
        return await asyncio.to_thread(scopes.bind(plain_handler, Message), Message())

    return run


@pytest.fixture(params=["generator", "async generator", "contextmanager", "asynccontextmanager"])
def events(request, registry):
    """Registers Session as a unit of work, in each form that a factory with a clean-up can take."""
    events = []

    def plain(engine: Engine) -> Iterator[Session]:
        try:
            yield Session(engine)
        except BaseException as error:
            events.append(f"rollback {type(error).__name__}")  # and swallows it
        else:
            events.append("commit")

    async def asynchronous(engine: Engine):
        with contextmanager(plain)(engine) as session:
            await asyncio.sleep(0)
            yield session

    factories = {
        "generator": plain,
        "async generator": asynchronous,
        "contextmanager": contextmanager(plain),
        "asynccontextmanager": asynccontextmanager(asynchronous),
    }
    registry.scoped(Session, factories[request.param])
    return events


def fail(_):
    raise KeyError("handler")


async def test_each_lifetime_is_shared_as_far_as_it_says(registry):
    async def handler(message, first: Orders, second: Orders):
        return first, second

    call = Scopes(registry).bind(handler, Message)
    (first, second), (later, _) = await call(Message()), await call(Message())
    assert first is not second
    assert first.session is second.session is not later.session
    assert first.session.engine is later.session.engine


async def test_a_function_that_injects_nothing_is_returned_as_it_is(registry):
    async def handler(message: Message, retries: int = 3, *rest, **more):
        pass

    assert Scopes(registry).bind(handler, Message) is handler


async def test_a_factory_can_take_what_the_caller_gave(registry, run):
    def session(message: Message):
        return message

    registry.scoped(Session, session)
    assert isinstance(await run(Scopes(registry), lambda orders: orders.session), Message)


async def test_a_unit_of_work_commits_or_rolls_back_but_cannot_hide_a_failure(registry, events, run):
    scopes = Scopes(registry)
    assert await run(scopes, lambda orders: type(orders.session)) is Session
    with pytest.raises(KeyError):
        await run(scopes, fail)
    assert events == ["commit", "rollback KeyError"]


async def test_a_failed_clean_up_fails_the_call_and_earlier_factories_see_it(registry, events, run):
    def orders(session: Session):
        yield Orders(session)
        raise OSError("flush")

    registry.scoped(Orders, orders)
    with pytest.raises(OSError, match="flush"):
        await run(Scopes(registry), id)
    assert events == ["rollback OSError"]


async def test_a_failing_factory_cleans_up_what_was_made_before_it(registry, events, run):
    def orders(session: Session):
        raise OSError("connect")

    registry.scoped(Orders, orders)
    with pytest.raises(OSError, match="connect"):
        await run(Scopes(registry), id)
    assert events == ["rollback OSError"]


async def test_a_cancelled_call_is_cleaned_up(registry, events):
    async def handler(session: Session):
        asyncio.current_task().cancel()
        await asyncio.Event().wait()

    with pytest.raises(asyncio.CancelledError):
        await asyncio.create_task(Scopes(registry).bind(handler)())
    assert events == ["rollback CancelledError"]


@pytest.mark.parametrize(("yields", "complaint"), [(0, "without yielding"), (2, "only once")])
async def test_a_factory_must_yield_exactly_once(registry, run, yields, complaint):
    def session():
        yield from range(yields)

    registry.scoped(Session, session)
    with pytest.raises(DependencyError, match=complaint):
        await run(Scopes(registry), id)


async def test_a_plain_function_has_scoped_things_on_its_thread_and_singletons_on_the_loop(registry):
    threads = {}

    def engine():
        threads["engine"] = threading.get_ident()

    def session(engine: Engine):
        threads["open"] = threading.get_ident()
        yield
        threads["close"] = threading.get_ident()

    def handler(session: Session):
        return threading.get_ident()

    registry.singleton(Engine, engine)
    registry.scoped(Session, session)
    thread = await asyncio.to_thread(Scopes(registry).bind(handler))
    assert threads == {"engine": threading.get_ident(), "open": thread, "close": thread}


async def test_a_plain_function_called_on_the_loop_fails_instead_of_deadlocking(registry):
    def handler(engine: Engine):
        pass

    with pytest.raises(DependencyError, match="on a thread"):
        Scopes(registry).bind(handler)()


async def test_a_singleton_is_made_once_under_a_rush_and_tried_again_after_a_failure(registry, run):
    attempts = []

    async def engine():
        attempts.append(None)
        await asyncio.sleep(0)
        if len(attempts) == 1:
            raise OSError("down")
        return Engine()

    registry.singleton(Engine, engine)
    scopes = Scopes(registry)
    calls = [run(scopes, lambda orders: orders.session.engine) for _ in range(8)]
    results = await asyncio.gather(*calls, return_exceptions=True)
    assert sorted(type(result).__name__ for result in set(results)) == ["Engine", "OSError"]
    assert len(attempts) == 2


async def test_tasks_that_share_a_scope_share_what_it_makes(registry, events):
    async with Scopes(registry).scope() as scope:
        first, second = await asyncio.gather(scope.get(Session), scope.get(Session))
    assert (first, events) == (second, ["commit"])
    with pytest.raises(DependencyError, match="has ended"):
        await scope.get(Session)


async def test_singletons_close_in_reverse_and_a_failure_stops_none(registry, caplog):
    closed = []

    def engine():
        yield Engine()
        closed.append("engine")

    async def session(engine: Engine):
        yield Session(engine)
        closed.append("session")
        raise OSError("goodbye")

    registry.singleton(Engine, engine)
    registry.singleton(Session, session)
    scopes = Scopes(registry)
    await scopes.create(Orders)
    await scopes.aclose()
    assert closed == ["session", "engine"]
    assert "Cleaning up Session failed" in caplog.text


def test_a_missing_dependency_shows_the_chain():
    def handler(message, orders: Orders):
        pass

    registry = Registry()
    registry.scoped(Orders)
    registry.scoped(Session)
    registry.requires(handler, Message)
    with pytest.raises(
        DependencyError, match="Nothing provides Engine: handler -> Orders -> Session -> Engine"
    ):
        registry.check()
    registry.check(builtins=[Engine])


def test_a_cycle_is_found_even_if_nothing_uses_it(registry):
    def engine(orders: Orders):
        pass

    registry.singleton(Engine, engine)
    with pytest.raises(DependencyError, match="Engine -> Orders -> Session -> Engine"):
        registry.check()


def test_nothing_lasting_may_hold_a_scoped_dependency_even_through_a_transient(registry):
    class Cache:
        def __init__(self, orders: Orders):
            pass

    with pytest.raises(DependencyError, match="scoped Session: Cache -> Orders -> Session"):
        registry.check(services=[Cache])
    registry.singleton(Cache)
    with pytest.raises(DependencyError, match="scoped Session: Cache -> Orders -> Session"):
        registry.check()


def test_what_a_caller_gives_exists_only_for_its_own_function(registry):
    def session(message: Message):
        pass

    def handler(message, session: Session):
        pass

    def timer(session: Session):
        pass

    registry.scoped(Session, session)
    registry.requires(handler, Message)
    registry.check()
    registry.requires(timer)
    with pytest.raises(DependencyError, match="timer -> Session -> Message"):
        registry.check()


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("def handler(message, what): ...", "`what` of handler: it has no type annotation"),
        ("def handler(message, what: 'Unseen'): ...", "name 'Unseen' is not defined"),
        ("def handler(): ...", "must take 1 positional"),
    ],
)
def test_a_parameter_that_cannot_be_injected_is_named(registry, source, complaint):
    namespace = {}
    exec(source, namespace)
    registry.requires(namespace["handler"], Message)
    with pytest.raises(DependencyError, match=complaint):
        registry.check()


async def test_optional_parameters_and_named_types(registry):
    Region = NewType("Region", str)
    Replica = Annotated[Engine, "replica"]

    async def handler(
        message: "OnlyForTypeCheckers",  # noqa: F821
        region: Region,
        replica: Replica,
        engine: Engine | None = None,
        other: threading.Thread | None = None,
    ):
        return region, replica, type(engine), other

    registry.instance(Region, "eu")
    registry.instance(Replica, "second")
    assert await Scopes(registry).bind(handler, Message)(Message()) == ("eu", "second", Engine, None)


async def test_an_override_wins_over_later_registrations_until_its_block_ends(registry):
    with registry.override(Engine, "fake"):
        registry.singleton(Engine)
        assert await Scopes(registry).get(Engine) == "fake"
    assert isinstance(await Scopes(registry).get(Engine), Engine)


async def test_an_overriding_factory_keeps_the_lifetime(registry, run):
    registry.override(Session, factory=list)
    scopes = Scopes(registry)
    first, second = [await run(scopes, lambda orders: orders.session) for _ in range(2)]
    assert first == []
    assert first is not second


async def test_the_scope_outlasts_an_async_function_behind_a_plain_decorator(registry, events):
    async def handler(session: Session):
        events.append("work")

    @functools.wraps(handler)
    def decorated(*arguments, **keywords):
        return handler(*arguments, **keywords)

    await asyncio.to_thread(Scopes(registry).bind(decorated))
    assert events == ["work", "commit"]
