"""Gives an app its schedules, and the parent the duty of firing them."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from relay.routing.features import Setup
from relay.routing.routes import Routing
from relay.schedules.firing import Schedules

if TYPE_CHECKING:
    from relay.schedules.definitions import Schedule


def schedules_of(setup: Setup) -> list["Schedule"]:
    from_code = {str(cron.name): cron.options for cron in setup.declared.get("cron", ())}
    if not (from_code or setup.host.settings.names("schedules")):
        return []
    from relay.schedules.definitions import build_schedules  # cron's parser is slow to import

    return build_schedules(setup.host.settings, from_code, skip_handlers=setup.skip_handlers)


def plug_in(setup: Setup, routing: Routing) -> Routing:
    return replace(routing, duties=[*routing.duties, partial(Schedules, schedules=schedules_of(setup))])
