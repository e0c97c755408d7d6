// lowp.IntegerScale.

const FLOOR = 0u;

fn apply_stage(at: vec4<u32>, sum: Wide) -> Wide {
    require_fit(fits_int32(sum));
    let multiplier = look_up(block.options.multiplier, at);
    let shift = u32(look_up(block.options.right_shift, at));
    // Two products, because sum + offset can need 33 bits.
    let product = wide_add(
        wide_multiply(bitcast<i32>(sum.x), multiplier),
        wide_multiply(look_up(block.options.offset, at), multiplier),
    );
    if block.options.rounding == FLOOR {
        return to_code(shift_rounding_down(product, shift));
    }
    return to_code(shift_rounding(product, shift, true));
}
