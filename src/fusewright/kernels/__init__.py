"""The description of a machine, the kernel language, and the kernels written in it."""
