// Storing results four at a time, where every row starts and ends on a quad.

@group(0) @binding(3) var<storage, read_write> out: array<Results>;

fn write_quad(corner: vec4<u32>, sums: Sums, row_sum: Sum, column_sums: Sums) {
    if corner.y < block.rows && corner.w < block.columns {
        var words = vec4<u32>();
        for (var column = 0u; column < 4u; column++) {
            let at = corner + vec4(0u, 0u, 0u, column);
            let word = result_bits(at, centre(at, sums[column], row_sum, column_sums[column])).x;
            words = vec4(words.yzw, word);
        }
        out[index(block.out, corner) / 4u] = pack_results(words);
    }
}
