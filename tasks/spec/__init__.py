"""What a user writes: operations, solvers and their spaces, and the datasets that they make."""
