from django.db import models


class Order(models.Model):
    total = models.DecimalField(max_digits=12, decimal_places=2)
    state = models.TextField(default="placed")


class Invoice(models.Model):
    order = models.OneToOneField(Order, on_delete=models.CASCADE)
    total = models.DecimalField(max_digits=12, decimal_places=2)
