// B as it comes, row after row.

const B_RUNS_ALONG_DEPTH = false;

fn load_b_row(at: vec4<u32>) -> Quad {
    if at.z >= block.depth || at.w >= block.columns {
        return Quad();
    }
    let first = index(block.b, at);
    let low = decode_b(b[first / 4u]);
    if ALIGNED {
        return low;
    }
    let count = min(4u, block.columns - at.w);
    return splice(low, decode_b(b[(first + count - 1u) / 4u]), first % 4u, count);
}

fn load_b(at: vec4<u32>) -> Square {
    let next = vec4(0u, 0u, 1u, 0u);
    return square_from_rows(
        Square(load_b_row(at), load_b_row(at + next), load_b_row(at + 2u * next), load_b_row(at + 3u * next)),
    );
}
