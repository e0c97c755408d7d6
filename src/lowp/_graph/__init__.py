"""lowp's own graph. It knows no file format: ONNX and .tflite only translate into it.

`ops` lists the few operators, and `primitives` and `reference` define them in NumPy. `tensor` and `build` make graphs
of them, and `functions` composes all else. `sizes` lets one graph serve many shapes. A `Model` runs a graph.

Once for a graph, `schedule` orders its steps. On the way, `simplifying` rewrites some operators, `fusion` gathers
elementwise work into `loops`, `places` says where each tensor lies, and `sequels` joins loops to the layers before
them. `lowering` then turns the steps into one native plan for a range of sizes.
"""
