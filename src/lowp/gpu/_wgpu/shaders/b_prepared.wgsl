// Reading B as `arrange` left it: whole quads, ready to multiply. Its view counts quads.

@group(0) @binding(2) var<storage, read> b: array<Stored>;

fn b_start(batch: u32, column: u32) -> u32 {
    return index(block.b, vec4(batch, 0u, 0u, quad_inside(column) / 4u));
}

fn fetch_b(start: u32, depth: u32) -> Stored {
    var stored = Stored();
    if depth < block.depth {
        stored = b[start + depth / STEP * block.b.strides.z];
    }
    return stored;
}

fn decode_b(stored: Stored) -> Quad {
    return decode(stored);
}
