"""The Grafana dashboards and Prometheus rules: their source, and how they reach a user."""
