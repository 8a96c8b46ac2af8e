"""The shell that runs the scheduler on Ray. Only modules that say so import Ray, which `session` prepares."""
