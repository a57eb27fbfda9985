"""Matrix products (GEMM): packing, microkernels, and the driver that runs them."""
