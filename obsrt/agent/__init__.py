"""All that runs in the watched program. It must never disturb it."""
