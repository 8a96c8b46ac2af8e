"""Writing to a terminal: the two streams, columns, and users' text made safe."""
