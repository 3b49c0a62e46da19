"""The portal: who a request is from, and so whose endpoints it may touch."""

import inspect
import logging
from collections.abc import Awaitable, Callable
from pathlib import Path
from uuid import UUID

from relay.dashboard.site import Refused, Site  # first, since it says which extra is missing

# isort: split
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response

from pool import redact
from relay.endpoints import Endpoints
from relay.portal import api
from relay.store.connection import Unavailable

log = logging.getLogger("relay")

Tenant = str | int | UUID | None
TenantOf = Callable[[Request], Tenant | Awaitable[Tenant]]


class Portal(Site):
    """`tenant_of` is a function of the request, plain or async. It returns None to refuse it.

    `most_endpoints` and `most_in_flight` bound what one customer can ask of the workers.
    """

    def __init__(
        self,
        endpoints: Endpoints,
        tenant_of: TenantOf,
        *,
        route: str | None = None,
        most_endpoints: int = 20,
        most_in_flight: int = 32,
    ) -> None:
        async def admit(request: Request) -> api.Customer:
            tenant = await run_in_threadpool(tenant_of, request)
            if inspect.isawaitable(tenant):
                tenant = await tenant
            # True, or a user object, is a mistake that could make one tenant of everybody.
            if isinstance(tenant, bool) or not isinstance(tenant, str | int | UUID) or tenant == "":
                raise Refused("Sign in to manage your webhooks.")
            return api.Customer(endpoints.for_tenant(str(tenant)), route, most_endpoints, most_in_flight)

        super().__init__(Path(__file__).parent / "static", api.READS, api.CHANGES, admit)

    async def failure(self, request: Request, error: Exception) -> Response:
        if isinstance(error, Unavailable):  # its text names the database's address and role
            log.warning("The portal cannot answer. %s", redact(str(error)))
            error = Refused("Webhooks cannot be managed just now. Try again shortly.", 503)
        return await super().failure(request, error)
