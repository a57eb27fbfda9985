"""The kernels, by subject. Each is written in the kernel language of `codegen`."""
