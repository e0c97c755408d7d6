// Up to four rows. Each element of B is used once, so it is read straight from its buffer.
// A column of threads shares out the depth of four columns, and its first thread adds up their sums.

const THREADS = THREADS_DOWN * THREADS_ACROSS;

struct Share {
    products: Products,
    row_sums: Sums,
    column_sums: Sums,
}

var<workgroup> shares: array<Share, THREADS>;  // [down][across]

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    // Neighbouring threads read neighbouring parts of B.
    let across = select(thread % THREADS_ACROSS, thread / THREADS_DOWN, B_RUNS_ALONG_DEPTH);
    let down = select(thread / THREADS_ACROSS, thread % THREADS_DOWN, B_RUNS_ALONG_DEPTH);
    let corner = vec4(group.z, 0u, 0u, group.x * TILE_COLUMNS + 4u * across);
    let next = vec4(0u, 1u, 0u, 0u);

    var own = Share();
    for (var depth = 4u * down; depth < block.depth; depth += TILE_DEPTH) {
        let at = corner + vec4(0u, 0u, depth, 0u);
        let rows = Square(load_a(at), load_a(at + next), load_a(at + 2u * next), load_a(at + 3u * next));
        let weights = load_b(at);
        own.products = add_products(own.products, rows, weights);
        own.row_sums += depth_sums(rows);
        own.column_sums += depth_sums(weights);
    }
    shares[down * THREADS_ACROSS + across] = own;
    workgroupBarrier();

    if down == 0u {
        for (var i = 1u; i < THREADS_DOWN && 4u * i < block.depth; i++) {
            let other = shares[i * THREADS_ACROSS + across];
            own.products[0] += other.products[0];
            own.products[1] += other.products[1];
            own.products[2] += other.products[2];
            own.products[3] += other.products[3];
            own.row_sums += other.row_sums;
            own.column_sums += other.column_sums;
        }
        write_products(corner, own.products, own.row_sums, own.column_sums);
    }
}
