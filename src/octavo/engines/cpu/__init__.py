"""The CPU engine: kernels generated as LLVM IR and run in one native call."""
