"""What runs the nodes that have no form in lowp's graph: ONNX's reference evaluator, and corrections to it."""
