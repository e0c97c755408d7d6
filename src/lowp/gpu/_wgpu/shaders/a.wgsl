// Reading A. Rows past the edge repeat the last, and are never stored. Depth past the end decodes as zeros.

@group(0) @binding(1) var<storage, read> a: array<Stored>;

fn a_start(batch: u32, row: u32) -> u32 {
    return index(block.a, vec4(batch, min(row, block.rows - 1u), 0u, 0u));
}

fn fetch_a(start: u32, depth: u32) -> Stored {
    const SIZE = 4u * STEP;
    var stored = blank_a();
    if depth < block.depth {
        let first = start + depth;
        stored = a[first / SIZE];
        if !ALIGNED {
            let count = min(SIZE, block.depth - depth);
            stored = splice(stored, a[(first + count - 1u) / SIZE], first % SIZE, count);
        }
    }
    return stored;
}
