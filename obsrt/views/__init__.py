"""Metrics, and what is drawn from a report: the page, the terminal, the notebook and a diff."""
