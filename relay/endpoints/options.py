"""The settings of a route with `to = "endpoints:"`."""

from dataclasses import dataclass
from ipaddress import ip_network
from typing import Literal

from pool import Duration, Secret
from relay.destinations.network import TlsOptions
from relay.endpoints.addresses import Network

DAY = 86_400.0


@dataclass(frozen=True)
class EndpointOptions(TlsOptions):
    encryption_key: tuple[Secret, ...] = ()
    allow_networks: tuple[str, ...] = ()
    proxy: Secret | None = None
    format: Literal["plain", "standard"] = "plain"
    endpoint_max_in_flight: int = 8
    notify_after: Duration = 300.0
    disable_after: Duration = 3 * DAY
    keep_attempts: Duration = 7 * DAY

    def __post_init__(self) -> None:
        if self.disable_after <= 0:
            raise ValueError("disable_after must be more than 0")
        if not 1 <= self.endpoint_max_in_flight <= 1000:
            raise ValueError("endpoint_max_in_flight must be 1 to 1000")
        self.networks()

    def networks(self) -> list[Network]:
        try:
            return [ip_network(network.strip()) for network in self.allow_networks]
        except ValueError as error:
            raise ValueError(f'allow_networks takes networks such as "10.1.0.0/16": {error}') from None
