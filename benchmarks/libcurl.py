"""Signed webhooks through the relay's own HTTP client and through libcurl, beside the fastest peer.

    python -m benchmarks.libcurl [--messages 100000] [--repeats 3]

libcurl gets its best case: its multi interface is driven directly, with no socket callbacks, and it checks no
address and keeps nothing of a reply. All else is the `webhook` scenario of `python -m benchmarks`.
"""

import argparse
import asyncio
import hmac
import os
import time
from base64 import b64decode, b64encode
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median

import pycurl

import relay
from relay.destinations.webhook import WebhookOptions

PLUG_IN = "[relay.destinations]\ncurl+http = benchmarks.libcurl:CurlWebhook\n"


class CurlWebhook(relay.Destination):
    Options = WebhookOptions

    def __init__(self, name, route, options):
        super().__init__(name, route, options)
        self._signer = hmac.new(b64decode(options.secret[0].removeprefix("whsec_")), digestmod="sha256")
        self._multi = pycurl.CurlMulti()
        self._multi.setopt(pycurl.M_MAXCONNECTS, route.concurrency)
        self._idle, self._waiting, self._driver = [], {}, None

    async def send(self, message):
        now, signer = int(time.time()), self._signer.copy()
        signer.update(f"{message.id_text}.{now}.".encode() + message.body)
        handle = self._idle.pop() if self._idle else self._new_handle()
        headers = [
            "content-type: application/json",
            f"relay-topic: {message.topic}",
            f"webhook-id: {message.id_text}",
            f"webhook-timestamp: {now}",
            f"webhook-signature: v1,{b64encode(signer.digest()).decode()}",
        ]
        handle.setopt(pycurl.HTTPHEADER, headers)
        handle.setopt(pycurl.POSTFIELDS, message.body)
        self._multi.add_handle(handle)
        status = self._waiting[handle] = asyncio.get_running_loop().create_future()
        self._driver = self._driver or asyncio.create_task(self._drive())
        if await status != 204:
            raise RuntimeError("the receiver did not acknowledge it")

    def _new_handle(self):
        handle = pycurl.Curl()
        handle.setopt(pycurl.URL, self.route.to.removeprefix("curl+"))
        handle.setopt(pycurl.USERAGENT, "outbox-relay")
        handle.setopt(pycurl.PROXY, "")
        handle.setopt(pycurl.NOSIGNAL, 1)
        return handle

    async def _drive(self):
        while self._waiting:
            self._multi.perform()
            _, done, failed = self._multi.info_read()
            for handle in done + [handle for handle, *_ in failed]:
                self._multi.remove_handle(handle)
                self._idle.append(handle)
                self._waiting.pop(handle).set_result(handle.getinfo(pycurl.RESPONSE_CODE))
            if not done:
                self._multi.select(0.001)
            await asyncio.sleep(0)
        self._driver = None


def main():
    # Workers import this module for its destination, and need none of these.
    from benchmarks.__main__ import _servers
    from benchmarks.suite import ours, peers, scenarios, trial

    class OnLibcurl(ours.Relay):
        name = "outbox-relay on libcurl"

        def load(self, stage):
            installed = stage.folder / "curl_webhook-1.dist-info"
            installed.mkdir()
            (installed / "METADATA").write_text("Name: curl-webhook\nVersion: 1\n")
            (installed / "entry_points.txt").write_text(PLUG_IN)
            stage.webhook_url = f"curl+{stage.webhook_url}"
            super().load(stage)

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--messages", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    folder = Path(os.environ.get("BENCHMARK_PEERS") or Path.home() / ".cache/outbox-relay/peers")
    peers.install(folder)
    peer = replace(peers.PEERS[0], folder=folder)
    contenders = [ours.Relay(), OnLibcurl(), peer]
    scenario = replace(scenarios.WEBHOOK, messages=options.messages)
    rates = {contender.name: [] for contender in contenders}
    with ExitStack() as stack:
        private = dict.fromkeys(["database_url", "postgres", "webhook_url"])
        servers = _servers(stack, private | {"messages": options.messages, "patience": 180})
        for _ in range(options.repeats):
            for contender in contenders:
                figures = trial.run(servers, contender, scenario)
                rates[contender.name].append(figures["per_second"])
                print(contender.name, {name: round(value, 1) for name, value in figures.items()}, flush=True)
    for name, measured in rates.items():
        ratio = median(measured) / median(rates[peer.name])
        print(f"{name}: {median(measured):,.0f} a second, {ratio:.2f} times {peer.name}")


if __name__ == "__main__":
    main()
