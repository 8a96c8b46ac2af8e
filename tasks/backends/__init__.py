"""What differs between a CPU rank and a GPU rank. Checking and timing are shared, one level up."""
