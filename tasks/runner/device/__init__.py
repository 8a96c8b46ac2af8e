"""A device and its memory: the interface of back ends, and the arrays that a kernel is checked and timed on."""
