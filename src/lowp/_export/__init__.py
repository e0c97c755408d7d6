"""A model as one object file and a C header, for a machine that has neither Python nor LLVM."""
