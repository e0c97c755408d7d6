// float16 in memory, as packed pairs: the sums are float32, so no device needs the shader-f16 feature.

alias Stored = vec2<u32>;

fn decode(stored: Stored) -> Quad {
    return Quad(unpack2x16float(stored.x), unpack2x16float(stored.y));
}

// `count` elements of the eight in `low` and `high`, after the first `skip`; then zeros.
fn splice(low: Stored, high: Stored, skip: u32, count: u32) -> Stored {
    let words = select(vec3(low, high.x), vec3(low.y, high), skip >= 2u);
    let joined = select(words.xy, (words.xy >> vec2(16u)) | (words.yz << vec2(16u)), (skip & 1u) != 0u);
    let even = select(vec2(0u), vec2(0xffffu), vec2(0u, 2u) < vec2(count));
    let odd = select(vec2(0u), vec2(0xffff0000u), vec2(1u, 3u) < vec2(count));
    return joined & (even | odd);
}

fn result_width() -> u32 {
    return 16u;
}

// To nearest, ties to even, as NumPy does. pack2x16float may round either way, and is undefined past 65504.
fn encode(value: f32) -> u32 {
    let bits = bitcast<u32>(value);
    let sign_bit = (bits >> 16u) & 0x8000u;
    let magnitude = bits & 0x7fffffffu;
    if magnitude > 0x7f800000u {
        return 0x7e00u;  // NaN
    }
    if magnitude < 0x38800000u {  // under 2**-14, where float16 counts in steps of 2**-24
        return sign_bit | u32(round(abs(value) * 16777216.0));
    }
    let rebiased = magnitude - ((127u - 15u) << 23u);
    let rounded = (rebiased + 0xfffu + ((rebiased >> 13u) & 1u)) >> 13u;
    return sign_bit | min(rounded, 0x7c00u);  // infinity at most
}
