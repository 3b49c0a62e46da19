"""For trying the example on your own machine, and not for production."""

import os

from psycopg.conninfo import conninfo_to_dict

address = conninfo_to_dict(os.environ["SHOP_DATABASE_URL"])
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": address.pop("dbname"),
        "OPTIONS": address,
    }
}
INSTALLED_APPS = ["relay.django", "shop"]
ROOT_URLCONF = "shop.urls"
ALLOWED_HOSTS = ["localhost", "127.0.0.1"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
