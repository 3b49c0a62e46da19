from django.db import migrations

from relay.django.database import migrate_schema


class Migration(migrations.Migration):
    atomic = False  # the relay's own transaction backs off from locks, and tries again
    # Going back keeps the schema: it may hold messages that are still owed.
    dependencies = (("relay", "0001_schema"),)
    operations = (migrations.RunPython(migrate_schema, migrations.RunPython.noop),)
