"""The folder that `record` and `run` put first on a program's PYTHONPATH. It must hold nothing else."""
