"""A worker inside a web API: requests queue their work, and a drain finishes what was accepted.

uvicorn examples.web_worker:app
curl -X POST localhost:8000/reports/sales
"""

import asyncio
import logging

from fastapi import FastAPI, HTTPException, Response

import pool

log = logging.getLogger("reports")
host = pool.Host("reports")
app = FastAPI(lifespan=host.lifespan)

requested: asyncio.Queue[str] = asyncio.Queue(maxsize=100)


@host.service()
class Reporter(pool.BackgroundService):
    async def run(self, stopping: pool.Stopping) -> None:
        while not (stopping.is_set() and requested.empty()):
            name = None
            async with stopping.interrupt():  # a stop ends the waiting, but not the work below
                name = await requested.get()
            if name is not None:
                await asyncio.sleep(0.1)  # stands for the slow part
                log.info("Built the report %s", name, extra={"event": "report.built", "report": name})


@app.post("/reports/{name}", status_code=202)
async def request_report(name: str) -> None:
    if requested.full():
        raise HTTPException(503, "Too many reports are waiting.")
    requested.put_nowait(name)


@app.get("/health/ready")
async def ready(response: Response) -> dict[str, bool]:
    checks = await host.health("ready")
    response.status_code = 200 if all(checks.values()) else 503
    return checks
