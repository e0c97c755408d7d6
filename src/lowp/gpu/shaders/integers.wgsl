// The arithmetic of 8-bit products. A block is shallow enough for 32-bit sums; all that follows is 64-bit.

alias Stored = u32;
alias Quad = u32;
alias Square = vec4<u32>;  // of A: four rows. Of B: four columns.
alias Sum = i32;
alias Sums = vec4<i32>;
alias Total = Wide;

struct Options {
    a_zero_point: View,
    b_zero_point: View,
    bias: View,
    multiplier: View,
    right_shift: View,
    offset: View,
    // 128 for uint8, else 0. Flipping that bit subtracts it and leaves an int8, so one dot serves all pairings.
    a_flip: u32,
    b_flip: u32,
    result_width: u32,  // in bits
    result_is_signed: u32,
    rounding: u32,  // an index into the stage's roundings
    lowest: i32,
    highest: i32,
}

// One binding for every small array, since OpenGL ES promises only four.
struct Table {
    overflowed: atomic<u32>,
    values: array<i32>,
}

@group(0) @binding(4) var<storage, read_write> table: Table;

const ONES = 0x01010101u;

fn look_up(view: View, at: vec4<u32>) -> i32 {
    return table.values[index(view, at)];
}

fn require_fit(fits: bool) {
    if !fits {
        atomicStore(&table.overflowed, 1u);
    }
}

fn to_code(x: Wide) -> Wide {
    return widen(clamp(saturate_int32(x), block.options.lowest, block.options.highest));
}

fn decode_a(stored: Stored) -> Quad {
    return stored ^ (block.options.a_flip * ONES);
}

fn decode_b(stored: Stored) -> Quad {
    return stored ^ (block.options.b_flip * ONES);
}

// `count` elements of the eight in `low` and `high`, after the first `skip`; then zeros.
fn splice(low: Quad, high: Quad, skip: u32, count: u32) -> Quad {
    let joined = (low >> (8u * skip)) | ((high << 8u) << (24u - 8u * skip));
    return joined & (0xffffffffu >> (32u - 8u * count));
}

fn square_from_rows(rows: Square) -> Square {
    let shifts = vec4(0u, 8u, 16u, 24u);
    let byte = vec4(0xffu);
    return ((vec4(rows.x) >> shifts) & byte)
        | (((vec4(rows.y) >> shifts) & byte) << vec4(8u))
        | (((vec4(rows.z) >> shifts) & byte) << vec4(16u))
        | ((vec4(rows.w) >> shifts) << vec4(24u));
}

// For Metal, wgpu declares a variable for each operand of each dot4I8Packed, named after the operand. Two calls in one
// function that share an operand would declare it twice, and not compile.
fn dot_quads(left: Quad, right: Quad) -> Sum {
    return dot4I8Packed(left, right);
}

fn multiply_add(sums: Sums, row: Quad, weights: Square) -> Sums {
    return sums + Sums(
        dot_quads(row, weights.x),
        dot_quads(row, weights.y),
        dot_quads(row, weights.z),
        dot_quads(row, weights.w),
    );
}

fn depth_sums(square: Square) -> Sums {
    return multiply_add(Sums(), ONES, square);
}

// sum((a - za) * (b - zb)) = sum(a * b) - za * sum(b) - zb * sum(a - za)
fn centre(at: vec4<u32>, sum: Sum, row_sum: Sum, column_sum: Sum) -> Total {
    let za = look_up(block.options.a_zero_point, at) - i32(block.options.a_flip);
    let zb = look_up(block.options.b_zero_point, at) - i32(block.options.b_flip);
    let corrections = wide_add(wide_multiply(-za, column_sum), wide_multiply(-zb, row_sum - i32(block.depth) * za));
    return wide_add(widen(sum), corrections);
}

fn store_wide(element: u32, x: Wide) {
    atomicStore(&out[2u * element], x.x);
    atomicStore(&out[2u * element + 1u], x.y);
}

fn add_partial(element: u32, total: Total) {
    store_wide(element, wide_add(total, Wide(atomicLoad(&out[2u * element]), atomicLoad(&out[2u * element + 1u]))));
}

fn write_result(at: vec4<u32>, total: Total) {
    let result = apply_stage(at, wide_add(total, widen(look_up(block.options.bias, at))));
    let element = index(block.out, at);
    if block.options.result_width == 64u {
        store_wide(element, result);
    } else if block.options.result_width == 32u {
        atomicStore(&out[element], result.x);
    } else {
        store_narrow(element, block.options.result_width, result.x);
    }
}
