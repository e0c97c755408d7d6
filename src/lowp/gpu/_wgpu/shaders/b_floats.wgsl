// Reading a B of floats as it comes, row after row.

@group(0) @binding(2) var<storage, read> b: array<Stored>;

fn b_start(batch: u32, column: u32) -> u32 {
    return index(block.b, vec4(batch, 0u, 0u, quad_inside(column)));
}

fn fetch_b(start: u32, depth: u32) -> Stored {
    var stored = Stored();
    if depth < block.depth {
        let first = start + depth * block.b.strides.z;
        stored = b[first / 4u];
        if !ALIGNED {
            stored = splice(stored, b[min(first / 4u + 1u, arrayLength(&b) - 1u)], first % 4u, 4u);
        }
    }
    return stored;
}

fn decode_b(stored: Stored) -> Quad {
    return decode(stored);
}
