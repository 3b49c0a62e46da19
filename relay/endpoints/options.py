"""The settings of a route with `to = "endpoints:"`."""

from dataclasses import dataclass
from ipaddress import ip_network

from pool import Duration, Secret
from relay.destinations.network import TlsOptions
from relay.endpoints.addresses import Network


@dataclass(frozen=True)
class EndpointOptions(TlsOptions):
    encryption_key: tuple[Secret, ...] = ()
    allow_networks: tuple[str, ...] = ()
    disable_after: Duration = 3 * 86_400.0

    def __post_init__(self) -> None:
        if self.disable_after <= 0:
            raise ValueError("disable_after must be more than 0")
        self.networks()

    def networks(self) -> list[Network]:
        try:
            return [ip_network(network.strip()) for network in self.allow_networks]
        except ValueError as error:
            raise ValueError(f'allow_networks takes networks such as "10.1.0.0/16": {error}') from None

    @property
    def given_up(self) -> str:
        return f"it failed for {self.disable_after / 3600:.3g} hours"
