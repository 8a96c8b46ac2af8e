"""Recordings of a program's Triton launches: their files, and the operations that they stand for."""
