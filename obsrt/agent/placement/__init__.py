"""Policies, and the placer that applies them to one call of one op."""
