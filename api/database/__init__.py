"""`wt.open`, `wt.merge`, `wt.publish` and `wt.diff`. The commands of those names call them, and only print."""
