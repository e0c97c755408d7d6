"""Generators of native code. Each fills one module, which is compiled and cached on its own."""
