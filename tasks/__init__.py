"""Records, spec classes, config spaces, back ends, checking, timing and built-in operations."""
