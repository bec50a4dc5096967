"""What both halves use: settings, errors, messages, patching, and the build cache."""
