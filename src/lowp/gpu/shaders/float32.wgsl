// float32 in memory.

alias Stored = vec4<f32>;

fn decode(stored: Stored) -> Quad {
    return stored;
}

fn store(element: u32, value: f32) {
    atomicStore(&out[element], bitcast<u32>(value));
}
