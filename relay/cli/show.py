import click

from relay.admin import Admin
from relay.admin.encoding import embed_payload, to_json
from relay.cli import layout
from relay.cli.operating import with_admin


@click.command("show")
@click.argument("id")
@with_admin
def command(admin: Admin, as_json: bool, id: str) -> None:
    """Tell one message's story on every route.

    Example: relay show 0b9c1f6e-5d0a-4c57-9a39-2f6c1f3f8f41
    """
    message = admin.messages.show(id)
    if as_json:
        click.echo(to_json(embed_payload(message)))
        return
    facts = {name: message[name] for name in ("id", "topic", "key", "created_at")}
    click.echo(layout.record(facts | layout.contents(message)))
    for each in message["deliveries"]:
        state = layout.state(each["how"] or each["state"])
        click.echo(f"\n{layout.text(each['route'] or 'no route')}: ", nl=False)
        click.secho(state.value, fg=state.colour, bold=True)
        click.echo(f"  {layout.text(each['detail'])}{layout.failures(each['failures'])}")
        if job := each["job"]:
            facts = {"Job": job["state"], "progress": layout.percent(job["progress"]), "result": job["value"]}
            told = ", ".join(f"{name} {fact}" for name, fact in facts.items() if fact)
            click.echo(f"  {layout.text(told)}")
