// lowp.Accumulator.

fn apply_stage(at: vec4<u32>, sum: Wide) -> Wide {
    let fits_word = select(sum.y == 0u, fits_int32(sum), block.options.result_is_signed != 0u);
    require_fit(fits_word || block.options.result_width == 64u);
    return sum;
}
