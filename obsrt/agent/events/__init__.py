"""Books what a probe has seen besides ops: copies, syncs, signs of waste and device time."""
