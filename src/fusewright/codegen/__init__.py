"""The kernel language, and its printers for LLVM, C and Triton."""
