"""Counts in memory that another process can read: the layout, the tables, and their sums."""
