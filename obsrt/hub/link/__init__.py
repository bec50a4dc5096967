"""How a watched process finds or starts its hub, and what the two tell each other."""
