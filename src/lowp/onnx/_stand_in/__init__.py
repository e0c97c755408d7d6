"""The part of onnxruntime's Python interface that CPU scripts use, on a lowp session."""
