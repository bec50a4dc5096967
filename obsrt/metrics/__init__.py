"""The catalogue of metrics, the collector that fills it, and the HTTP endpoint."""
