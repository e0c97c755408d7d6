"""lowp's own graph. It knows no file format: ONNX and .tflite only translate into it.

`ops` lists the few operators, and `primitives` and `reference` define them in NumPy. `tensor` and `build` make graphs
of them, and `functions` composes all else. `sizes` lets one graph serve many shapes. A `Model` runs a graph.

Once for a graph, `schedule` orders its steps, `fusion` gathers elementwise work into `loops`, and `places` says where
each tensor lies. `lowering` then turns those steps into one native program for each shape.
"""
