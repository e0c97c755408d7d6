// The arithmetic of 8-bit products. A block is shallow enough for 32-bit sums; all that follows is 64-bit.

const STEP = 4u;

alias Stored = vec4<u32>;
alias Quad = vec4<u32>;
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
    column_sums: View,  // a layer's; zeros where the kernel works them out
    // 128 for uint8, else 0. Flipping that bit subtracts it and leaves an int8, so one dot serves all pairings.
    // The zero points in the table are those of the int8 values.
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

fn decode(stored: Stored) -> Quad {
    return stored;
}

fn blank_a() -> Stored {
    return Stored(block.options.a_flip * ONES);
}

fn decode_a(stored: Stored) -> Quad {
    return stored ^ blank_a();
}

// `count` elements of the 32 in `low` and `high`, after the first `skip`; then those of a blank.
fn splice(low: Stored, high: Stored, skip: u32, count: u32) -> Stored {
    let words = skip_words(low, high, skip / 4u);
    let following = vec4(words.yzw, skip_words(high, high, skip / 4u).x);
    let skipped_bits = vec4(skip % 4u * 8u);
    let joined = (words >> skipped_bits) | ((following << vec4(8u)) << (24u - skipped_bits));
    let kept = min(vec4(count) - min(vec4(count), vec4(0u, 4u, 8u, 12u)), vec4(4u));
    let past_end = (vec4(0xffffffffu) << (4u * kept)) << (4u * kept);  // WGSL takes a shift of 32 as none
    return (joined & ~past_end) | (blank_a() & past_end);
}

// wgpu gives this to the device's own instruction where there is one, and otherwise unpacks the bytes.
// For Metal, it declares a variable for each operand of each dot4I8Packed, named after the operand. Two calls in one
// function that share an operand would declare it twice, and not compile.
fn dot_words(left: u32, right: u32) -> Sum {
    return dot4I8Packed(left, right);
}

fn multiply_add(sums: Sums, word: u32, weights: Quad) -> Sums {
    return sums + Sums(
        dot_words(word, weights.x),
        dot_words(word, weights.y),
        dot_words(word, weights.z),
        dot_words(word, weights.w),
    );
}

// sum((a - za) * (b - zb)) = sum(a * b) - za * sum(b) - zb * sum(a - za)
fn centre(at: vec4<u32>, sum: Sum, row_sum: Sum, column_sum: Sum) -> Total {
    let za = look_up(block.options.a_zero_point, at);
    let zb = look_up(block.options.b_zero_point, at);
    let for_a = wide_multiply(-za, column_sum + look_up(block.options.column_sums, at));
    let for_b = wide_multiply(-zb, row_sum - i32(block.depth) * za);
    return wide_add(widen(sum), wide_add(for_a, for_b));
}

fn add_totals(x: Total, y: Total) -> Total {
    return wide_add(x, y);
}

fn result_width() -> u32 {
    return block.options.result_width;
}

fn result_bits(at: vec4<u32>, total: Total) -> vec2<u32> {
    return apply_stage(at, wide_add(total, widen(look_up(block.options.bias, at))));
}
