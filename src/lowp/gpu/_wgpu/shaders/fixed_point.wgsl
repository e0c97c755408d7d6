// lowp.FixedPoint. The table's offset is the stage's zero point.

const DOUBLE = 0u;
const SINGLE = 2u;

fn apply_stage(at: vec4<u32>, sum: Wide) -> Wide {
    require_fit(fits_int32(sum));
    let multiplier = look_up(block.options.multiplier, at);
    let shift = look_up(block.options.right_shift, at);
    var scaled: Wide;
    if block.options.rounding == SINGLE {
        scaled = shift_rounding(wide_multiply(bitcast<i32>(sum.x), multiplier), u32(31 + shift), false);
    } else {
        let x = saturate_int32(wide_multiply(bitcast<i32>(sum.x), 1i << u32(max(-shift, 0))));
        let high = shift_rounding(wide_multiply(x, multiplier), 31u, false);
        scaled = shift_rounding(high, u32(max(shift, 0)), block.options.rounding == DOUBLE);
    }
    return to_code(wide_add(scaled, widen(look_up(block.options.offset, at))));
}
