from django import forms
from django.db import connection, transaction
from django.http import JsonResponse
from django.shortcuts import get_object_or_404
from django.views.decorators.http import require_POST

import relay
from shop.events import OrderPaid
from shop.models import Order

OrderForm = forms.modelform_factory(Order, fields=["total"])


@require_POST
@transaction.atomic
def place(request):
    form = OrderForm(request.POST)
    if not form.is_valid():
        return JsonResponse(form.errors, status=400)
    order = form.save()
    relay.enqueue(
        connection, "order.expired", order.id, key=order.id, delay="30m", dedupe_key=f"expire-{order.id}"
    )
    return JsonResponse({"id": order.id}, status=201)


@require_POST
@transaction.atomic
def pay(request, order_id):
    order = get_object_or_404(Order.objects.select_for_update(), id=order_id, state="placed")
    order.state = "paid"
    order.save()
    relay.cancel(connection, dedupe_key=f"expire-{order.id}")
    relay.enqueue(connection, "order.paid", OrderPaid(order.id, order.total), key=order.id)
    return JsonResponse({"state": order.state})
