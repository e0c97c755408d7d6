// Signed 64-bit integers, which WGSL lacks.

alias Wide = vec2<u32>;  // the low word, then the high one

fn widen(x: i32) -> Wide {
    return bitcast<Wide>(vec2(x, x >> 31u));
}

fn fits_int32(x: Wide) -> bool {
    return x.y == widen(bitcast<i32>(x.x)).y;
}

fn is_negative(x: Wide) -> bool {
    return bitcast<i32>(x.y) < 0;
}

fn saturate_int32(x: Wide) -> i32 {
    return bitcast<i32>(select(select(0x7fffffffu, 0x80000000u, is_negative(x)), x.x, fits_int32(x)));
}

fn wide_add(x: Wide, y: Wide) -> Wide {
    let low = x.x + y.x;
    return Wide(low, x.y + y.y + u32(low < x.x));
}

fn wide_multiply(x: i32, y: i32) -> Wide {
    let both = bitcast<vec2<u32>>(vec2(x, y));
    let low = both & vec2(0xffffu);
    let high = both >> vec2(16u);
    let first = high.x * low.y + ((low.x * low.y) >> 16u);
    let second = low.x * high.y + (first & 0xffffu);
    let top = high.x * high.y + (first >> 16u) + (second >> 16u);
    // Read as unsigned, a negative factor is 2**32 too large.
    return Wide(both.x * both.y, top - select(0u, both.y, x < 0) - select(0u, both.x, y < 0));
}

// x / 2**shift rounded down, for a shift from 0 to 63. WGSL takes each 32-bit shift modulo 32.
fn shift_rounding_down(x: Wide, shift: u32) -> Wide {
    let within = shift % 32u;
    let high = bitcast<i32>(x.y) >> within;
    let low = (x.x >> within) | ((x.y << 1u) << (31u - within));
    return select(Wide(low, bitcast<u32>(high)), widen(high), shift >= 32u);
}

// x / 2**shift to the nearest integer. Ties go away from zero, or else up.
fn shift_rounding(x: Wide, shift: u32, ties_away: bool) -> Wide {
    if shift == 0u {
        return x;
    }
    let bit = 1u << ((shift - 1u) % 32u);
    let midpoint = select(Wide(bit, 0u), Wide(0u, bit), shift > 32u);
    let nudge = widen(-i32(ties_away && is_negative(x)));
    return shift_rounding_down(wide_add(wide_add(x, midpoint), nudge), shift);
}
