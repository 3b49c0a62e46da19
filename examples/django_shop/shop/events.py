from dataclasses import dataclass
from decimal import Decimal


@dataclass
class OrderPaid:
    order_id: int
    total: Decimal
