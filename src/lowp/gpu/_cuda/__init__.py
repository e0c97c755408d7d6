"""The back end for NVIDIA GPUs: PTX text, written in Python and given to the driver through cuda-bindings."""
