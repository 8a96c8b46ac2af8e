"""The scheduler: events in, commands out. Nothing here uses Ray, a clock or I/O."""
