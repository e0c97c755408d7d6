// Reading an 8-bit B as it comes, row after row. A step is a word from each of four rows, which decoding transposes.

@group(0) @binding(2) var<storage, read> b: array<u32>;

fn b_start(batch: u32, column: u32) -> u32 {
    return index(block.b, vec4(batch, 0u, 0u, quad_inside(column)));
}

fn fetch_word(start: u32, depth: u32) -> u32 {
    var word = block.options.b_flip * ONES;
    if depth < block.depth {
        let first = start + depth * block.b.strides.z;
        word = b[first / 4u];
        if !ALIGNED {
            let high = b[min(first / 4u + 1u, arrayLength(&b) - 1u)];
            let skipped_bits = first % 4u * 8u;
            word = (word >> skipped_bits) | ((high << 8u) << (24u - skipped_bits));
        }
    }
    return word;
}

fn fetch_b(start: u32, depth: u32) -> Stored {
    return Stored(
        fetch_word(start, depth),
        fetch_word(start, depth + 1u),
        fetch_word(start, depth + 2u),
        fetch_word(start, depth + 3u),
    );
}

fn decode_b(stored: Stored) -> Quad {
    let rows = stored ^ vec4(block.options.b_flip * ONES);
    let shifts = vec4(0u, 8u, 16u, 24u);
    let byte = vec4(0xffu);
    return ((vec4(rows.x) >> shifts) & byte)
        | (((vec4(rows.y) >> shifts) & byte) << vec4(8u))
        | (((vec4(rows.z) >> shifts) & byte) << vec4(16u))
        | ((vec4(rows.w) >> shifts) << vec4(24u));
}
