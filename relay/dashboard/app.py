"""The dashboard: its pages, its API and who may use them."""

from starlette.requests import Request

from relay.admin import Admin
from relay.dashboard import api
from relay.dashboard.access import Access, Authorize
from relay.dashboard.site import STATIC, Site


class Dashboard(Site):
    """Give either `token`, or `authorize`: a function of the request, plain or async, that returns True."""

    def __init__(self, admin: Admin, *, token: str | None = None, authorize: Authorize | None = None) -> None:
        access = Access(token, authorize)

        async def admit(request: Request) -> Admin:
            await access.check(request)
            return admin

        super().__init__(STATIC, api.READS, api.CHANGES, admit)
