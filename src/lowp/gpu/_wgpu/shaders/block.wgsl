// The part of a product that one dispatch computes. Every shader starts with this file.
//
// A position is (batch, row, depth, column), counted from the block's corner.
// A step is STEP elements of depth. A quad is four steps of a row of A, or one step of four columns of B.
// A quad is a `Stored` in memory, and a `Quad` once it is decoded.

struct View {
    strides: vec4<u32>,
    start: u32,
}

struct Block {
    is_first: u32,  // of the slices of a split depth
    rows: u32,
    depth: u32,
    columns: u32,
    a: View,
    b: View,
    out: View,
    options: Options,
}

@group(0) @binding(0) var<uniform> block: Block;

fn index(view: View, at: vec4<u32>) -> u32 {
    return view.start + dot(view.strides, at);
}

// Columns past the edge repeat the last quad, and are never stored.
fn quad_inside(column: u32) -> u32 {
    return min(column, (block.columns - 1u) & ~3u);
}

// Four of the eight words in `low` and `high`, after the first `skip`.
fn skip_words(low: vec4<u32>, high: vec4<u32>, skip: u32) -> vec4<u32> {
    let odd = (skip & 1u) != 0u;
    let near = select(low, vec4(low.yzw, high.x), odd);
    let far = select(vec4(low.zw, high.xy), vec4(low.w, high.xyz), odd);
    return select(near, far, skip >= 2u);
}
