"""The relay's own async handlers."""

import work

import relay

app = relay.App()


@app.handler("plain")
async def plain(message: relay.Message) -> None:
    work.nothing()


@app.handler("tracked", track=True)
async def tracked(message: relay.Message) -> dict:
    work.nothing()
    return {"number": message.payload}


@app.handler("job")
async def job(message: relay.Message, job: relay.Job) -> dict:
    work.nothing()
    return {"number": message.payload, "from": job.checkpoint}
