from django.apps import AppConfig


class RelayConfig(AppConfig):
    name = "relay.django"
    label = "relay"
    verbose_name = "Outbox relay"
