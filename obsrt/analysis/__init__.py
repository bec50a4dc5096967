"""From a snapshot to the lines at fault."""
