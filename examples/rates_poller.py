"""Polls an exchange-rate API through an injected HTTP client, and backs off while the API fails.

RATES_API__URL=https://rates.example/latest python examples/rates_poller.py
"""

import logging
from collections.abc import AsyncIterator
from dataclasses import dataclass

import httpx

import pool

log = logging.getLogger("rates")
host = pool.Host("rates")


@host.options("api")
@dataclass(frozen=True)
class Api:
    url: str
    every: pool.Duration = 3600
    first_retry: pool.Duration = 5


async def open_client() -> AsyncIterator[httpx.AsyncClient]:
    async with httpx.AsyncClient(timeout=10) as client:
        yield client


host.singleton(httpx.AsyncClient, open_client)


@host.service()
class Poller(pool.BackgroundService):
    def __init__(self, client: httpx.AsyncClient, api: Api) -> None:
        self.client = client
        self.api = api

    async def run(self, stopping: pool.Stopping) -> None:
        delay, retry = 0.0, self.api.first_retry
        while await stopping.sleep(delay):
            try:
                response = await self.client.get(self.api.url)
                rates = response.raise_for_status().json()["rates"]
            except (httpx.HTTPError, ValueError, KeyError) as error:
                delay, retry = retry, min(retry * 2, self.api.every)
                log.warning("The API failed: %r", error, extra={"event": "rates.failed", "retry_in": delay})
            else:
                delay, retry = self.api.every, self.api.first_retry
                log.info("Fetched the rates", extra={"event": "rates.fetched", "rates": rates})


if __name__ == "__main__":
    host.run()
