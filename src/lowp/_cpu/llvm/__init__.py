"""LLVM IR from Python, and compiling, loading and storing it. Nothing here knows an operator."""
