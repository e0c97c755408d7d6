// The arithmetic of alpha * a @ b + beta * c, in float32.

alias Quad = vec4<f32>;
alias Square = mat4x4<f32>;  // of A: four rows. Of B: four steps of depth.
alias Sum = f32;
alias Sums = vec4<f32>;
alias Total = f32;

struct Options {
    c: View,
    alpha: f32,
    beta: f32,
}

@group(0) @binding(4) var<storage, read> c: array<Stored>;

fn decode_a(stored: Stored) -> Quad {
    return decode(stored);
}

fn decode_b(stored: Stored) -> Quad {
    return decode(stored);
}

// `count` elements of the eight in `low` and `high`, after the first `skip`; then zeros.
fn splice(low: Quad, high: Quad, skip: u32, count: u32) -> Quad {
    let odd = (skip & 1u) != 0u;
    let near = select(low, Quad(low.yzw, high.x), odd);
    let far = select(Quad(low.zw, high.xy), Quad(low.w, high.xyz), odd);
    return select(Quad(), select(near, far, skip >= 2u), vec4(0u, 1u, 2u, 3u) < vec4(count));
}

fn square_from_rows(rows: Square) -> Square {
    return rows;
}

fn multiply_add(sums: Sums, row: Quad, weights: Square) -> Sums {
    return sums + row.x * weights[0] + row.y * weights[1] + row.z * weights[2] + row.w * weights[3];
}

// Only zero points need the sums of an operand, so the compiler drops these.
fn depth_sums(square: Square) -> Sums {
    return Sums();
}

fn centre(at: vec4<u32>, sum: Sum, row_sum: Sum, column_sum: Sum) -> Total {
    return sum;
}

fn add_partial(element: u32, total: Total) {
    atomicStore(&out[element], bitcast<u32>(bitcast<f32>(atomicLoad(&out[element])) + total));
}

fn write_result(at: vec4<u32>, total: Total) {
    var value = block.options.alpha * total;
    if block.options.beta != 0.0 {
        let element = index(block.options.c, at);
        value += block.options.beta * decode(c[element / 4u])[element % 4u];
    }
    store(index(block.out, at), value);
}
