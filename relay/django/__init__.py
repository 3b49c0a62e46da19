"""The Django app. Add "relay.django" to INSTALLED_APPS; `docs/django.md` has the rest."""
