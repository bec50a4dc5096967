"""The page. The endpoint refreshes it, a file holds it frozen, and a notebook shows its content."""
