// Storing results one at a time, or adding to the totals of a split depth.

// Atomic because results narrower than a word share it with another thread's.
@group(0) @binding(3) var<storage, read_write> out: array<atomic<u32>>;

fn store(element: u32, width: u32, bits: vec2<u32>) {
    if width == 64u {
        atomicStore(&out[2u * element], bits.x);
        atomicStore(&out[2u * element + 1u], bits.y);
    } else if width == 32u {
        atomicStore(&out[element], bits.x);
    } else {
        let per_word = 32u / width;
        let shift = element % per_word * width;
        let mask = ((1u << width) - 1u) << shift;
        atomicAnd(&out[element / per_word], ~mask);  // the buffer may hold an earlier result
        atomicOr(&out[element / per_word], (bits.x << shift) & mask);
    }
}

fn write_result(at: vec4<u32>, total: Total) {
    store(index(block.out, at), result_width(), result_bits(at, total));
}

fn add_partial(at: vec4<u32>, total: Total) {
    let element = index(block.out, at);
    var before = vec2<u32>();
    if block.is_first == 0u {
        before = vec2(atomicLoad(&out[2u * element]), atomicLoad(&out[2u * element + 1u]));
    }
    store(element, 64u, add_totals(before, total));
}

fn write_quad(corner: vec4<u32>, sums: Sums, row_sum: Sum, column_sums: Sums) {
    for (var column = 0u; corner.y < block.rows && column < 4u && corner.w + column < block.columns; column++) {
        let at = corner + vec4(0u, 0u, 0u, column);
        let total = centre(at, sums[column], row_sum, column_sums[column]);
        if PARTIAL {
            add_partial(at, total);
        } else {
            write_result(at, total);
        }
    }
}
