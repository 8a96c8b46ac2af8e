"""Planning, search, the scheduler and the Ray shell that runs it."""
