"""The endpoint: its routes, and who may use them."""
