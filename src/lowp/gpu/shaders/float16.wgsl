// float16 in memory, as packed pairs: the sums are float32, so no device needs the shader-f16 feature.

alias Stored = vec2<u32>;

fn decode(stored: Stored) -> Quad {
    return Quad(unpack2x16float(stored.x), unpack2x16float(stored.y));
}

// To nearest, ties to even, as NumPy does. pack2x16float may round either way, and is undefined past 65504.
fn to_float16(value: f32) -> u32 {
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

fn store(element: u32, value: f32) {
    store_narrow(element, 16u, to_float16(value));
}
