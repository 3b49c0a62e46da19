import relay
from relay.django.worker import app
from shop.events import OrderPaid
from shop.models import Invoice, Order


@app.handler("order.paid")
def write_invoice(paid: OrderPaid) -> None:
    # A message can come twice, so a second run has to change nothing.
    Invoice.objects.get_or_create(order_id=paid.order_id, defaults={"total": paid.total})


@app.handler("order.expired")
def expire(message: relay.Message) -> None:
    Order.objects.filter(id=message.payload, state="placed").update(state="expired")
