"""What a callable kernel needs: its parameters, and how to start it on the caller's arrays."""
