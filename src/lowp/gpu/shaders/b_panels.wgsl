// B as `prepare` reshaped it (see _panels.py): whole squares, ready to multiply. Its view counts squares.

const B_RUNS_ALONG_DEPTH = true;

fn load_b(at: vec4<u32>) -> Square {
    if at.z >= block.depth || at.w >= block.columns {
        return Square();
    }
    let first = 4u * index(block.b, at / 4u);
    return Square(decode_b(b[first]), decode_b(b[first + 1u]), decode_b(b[first + 2u]), decode_b(b[first + 3u]));
}
