"""`wt.Command`: outside programs are built into archives, and run in private folders, alone or under MPI."""
