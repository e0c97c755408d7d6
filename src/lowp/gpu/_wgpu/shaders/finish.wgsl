// Turns the totals of a product whose depth was split into results. They take the place of A.

const THREADS = 64u;

@group(0) @binding(1) var<storage, read> totals: array<Total>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    for (var i = thread; i < TILE_ROWS * TILE_COLUMNS; i += THREADS) {
        let at = vec4(group.z, group.y * TILE_ROWS + i / TILE_COLUMNS, 0u, group.x * TILE_COLUMNS + i % TILE_COLUMNS);
        if at.y < block.rows && at.w < block.columns {
            write_result(at, totals[index(block.a, at)]);
        }
    }
}
