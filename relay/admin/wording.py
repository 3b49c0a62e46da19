"""Numbers as people say them."""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def age(seconds: float) -> str:
    """Two units at most: 45s, 3m20s, 2h5m, 3d4h."""
    minutes, rest = divmod(int(max(seconds, 0)), 60)
    parts = [(minutes // 1440, "d"), (minutes // 60 % 24, "h"), (minutes % 60, "m"), (rest, "s")]
    first = next((place for place, (amount, _) in enumerate(parts) if amount), None)
    if first is None:
        return "0s"
    return "".join(f"{amount}{unit}" for amount, unit in parts[first : first + 2] if amount)
