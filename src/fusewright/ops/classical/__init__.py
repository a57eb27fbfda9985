"""The primitives of classical machine learning, which have kernels for the CPU and for C."""
