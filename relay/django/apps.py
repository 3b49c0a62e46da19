from django.apps import AppConfig
from django.core import checks
from django.db.models.signals import post_migrate


class RelayConfig(AppConfig):
    name = "relay.django"
    label = "relay"
    verbose_name = "Outbox relay"

    def ready(self) -> None:
        from relay.django.checks import check_driver
        from relay.django.deploying import after_migrate

        checks.register(check_driver, checks.Tags.compatibility)
        post_migrate.connect(after_migrate, sender=self)
