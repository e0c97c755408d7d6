// The arithmetic of alpha * a @ b + beta * c, in float32.

const STEP = 1u;

alias Quad = vec4<f32>;
alias Sum = f32;
alias Sums = vec4<f32>;
alias Total = vec2<u32>;  // a float's bits and a spare word, so that totals are as large as 8-bit ones

struct Options {
    c: View,
    alpha: f32,
    beta: f32,
}

@group(0) @binding(4) var<storage, read> c: array<Stored>;

fn blank_a() -> Stored {
    return Stored();
}

fn decode_a(stored: Stored) -> Quad {
    return decode(stored);
}

fn multiply_add(sums: Sums, value: f32, weights: Quad) -> Sums {
    return sums + value * weights;
}

fn centre(at: vec4<u32>, sum: Sum, row_sum: Sum, column_sum: Sum) -> Total {
    return Total(bitcast<u32>(sum), 0u);
}

fn add_totals(x: Total, y: Total) -> Total {
    return Total(bitcast<u32>(bitcast<f32>(x.x) + bitcast<f32>(y.x)), 0u);
}

fn result_bits(at: vec4<u32>, total: Total) -> vec2<u32> {
    var value = block.options.alpha * bitcast<f32>(total.x);
    if block.options.beta != 0.0 {
        let element = index(block.options.c, at);
        value += block.options.beta * decode(c[element / 4u])[element % 4u];
    }
    return vec2(encode(value), 0u);
}
