// float32 in memory.

alias Stored = vec4<u32>;

fn decode(stored: Stored) -> Quad {
    return bitcast<Quad>(stored);
}

// `count` elements of the eight in `low` and `high`, after the first `skip`; then zeros.
fn splice(low: Stored, high: Stored, skip: u32, count: u32) -> Stored {
    return select(Stored(), skip_words(low, high, skip), vec4(0u, 1u, 2u, 3u) < vec4(count));
}

fn result_width() -> u32 {
    return 32u;
}

fn encode(value: f32) -> u32 {
    return bitcast<u32>(value);
}
