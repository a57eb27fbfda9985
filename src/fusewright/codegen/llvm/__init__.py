"""Prints the kernel language as LLVM IR, and compiles that to object files."""
