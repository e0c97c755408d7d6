// The part of a product that one dispatch computes. Every kernel starts with this file.
//
// A position is (batch, row, depth, column), counted from the block's corner.
// A quad is four neighbouring elements, and a square is four quads.

struct View {
    strides: vec4<u32>,
    start: u32,
}

struct Block {
    batch: u32,
    rows: u32,
    depth: u32,
    columns: u32,
    a: View,
    b: View,
    out: View,
    options: Options,
}

@group(0) @binding(0) var<uniform> block: Block;
// Atomic because results narrower than a word share it with another thread's. It starts as zeros.
@group(0) @binding(3) var<storage, read_write> out: array<atomic<u32>>;

fn index(view: View, at: vec4<u32>) -> u32 {
    return view.start + dot(view.strides, at);
}

fn store_narrow(element: u32, width: u32, bits: u32) {
    let per_word = 32u / width;
    atomicOr(&out[element / per_word], extractBits(bits, 0u, width) << (element % per_word * width));
}
