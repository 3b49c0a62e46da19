"""Which topics go where: routes, and the handlers at their ends."""
