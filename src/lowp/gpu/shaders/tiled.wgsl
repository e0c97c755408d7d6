// A workgroup computes one tile of the result. It copies a slice of A and of B to workgroup memory,
// and each thread then adds to one 4x4 patch of sums in each half of the tile:
//
//     top left    | top right       right: only if WIDE
//     ------------+-------------
//     bottom left | bottom right    bottom: only if TALL

const THREADS = THREADS_DOWN * THREADS_ACROSS;
const TALL = TILE_ROWS == 8u * THREADS_DOWN;
const WIDE = TILE_COLUMNS == 8u * THREADS_ACROSS;
const STEPS = TILE_DEPTH / 4u;
const SQUARES_ACROSS = TILE_COLUMNS / 4u;

var<workgroup> a_slice: array<Quad, STEPS * TILE_ROWS>;  // [step][row]
// [step][quad of a square][square], so that neighbouring threads read neighbouring quads.
var<workgroup> b_slice: array<Quad, STEPS * TILE_COLUMNS>;

fn copy_slices(corner: vec4<u32>, thread: u32) {
    for (var i = thread; i < STEPS * TILE_ROWS; i += THREADS) {
        let row = i / STEPS;
        let step = i % STEPS;
        a_slice[step * TILE_ROWS + row] = load_a(corner + vec4(0u, row, 4u * step, 0u));
    }
    for (var i = thread; i < STEPS * SQUARES_ACROSS; i += THREADS) {
        let across = select(i % SQUARES_ACROSS, i / STEPS, B_RUNS_ALONG_DEPTH);
        let step = select(i / SQUARES_ACROSS, i % STEPS, B_RUNS_ALONG_DEPTH);
        let square = load_b(corner + vec4(0u, 0u, 4u * step, 4u * across));
        let first = step * TILE_COLUMNS + across;
        b_slice[first] = square[0];
        b_slice[first + SQUARES_ACROSS] = square[1];
        b_slice[first + 2u * SQUARES_ACROSS] = square[2];
        b_slice[first + 3u * SQUARES_ACROSS] = square[3];
    }
}

fn a_square(step: u32, down: u32) -> Square {
    let first = step * TILE_ROWS + 4u * down;
    return Square(a_slice[first], a_slice[first + 1u], a_slice[first + 2u], a_slice[first + 3u]);
}

fn b_square(step: u32, across: u32) -> Square {
    let first = step * TILE_COLUMNS + across;
    return Square(
        b_slice[first],
        b_slice[first + SQUARES_ACROSS],
        b_slice[first + 2u * SQUARES_ACROSS],
        b_slice[first + 3u * SQUARES_ACROSS],
    );
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let corner = vec4(group.z, group.y * TILE_ROWS, 0u, group.x * TILE_COLUMNS);
    let down = thread / THREADS_ACROSS;
    let across = thread % THREADS_ACROSS;
    var top_left = Products();
    var top_right = Products();
    var bottom_left = Products();
    var bottom_right = Products();
    var top_sums = Sums();
    var bottom_sums = Sums();
    var left_sums = Sums();
    var right_sums = Sums();

    for (var depth = 0u; depth < block.depth; depth += TILE_DEPTH) {
        copy_slices(corner + vec4(0u, 0u, depth, 0u), thread);
        workgroupBarrier();
        let steps = min(STEPS, (block.depth - depth + 3u) / 4u);
        for (var step = 0u; step < steps; step++) {
            let top = a_square(step, down);
            let left = b_square(step, across);
            var right = Square();
            top_left = add_products(top_left, top, left);
            top_sums += depth_sums(top);
            left_sums += depth_sums(left);
            if WIDE {
                right = b_square(step, across + THREADS_ACROSS);
                top_right = add_products(top_right, top, right);
                right_sums += depth_sums(right);
            }
            if TALL {
                let bottom = a_square(step, down + THREADS_DOWN);
                bottom_left = add_products(bottom_left, bottom, left);
                bottom_sums += depth_sums(bottom);
                if WIDE {
                    bottom_right = add_products(bottom_right, bottom, right);
                }
            }
        }
        workgroupBarrier();
    }

    // A loop over copies, so that the output stage is compiled once and not four times.
    var products = array(array(top_left, top_right), array(bottom_left, bottom_right));
    var row_sums = array(top_sums, bottom_sums);
    var column_sums = array(left_sums, right_sums);
    for (var y = 0u; y <= u32(TALL); y++) {
        for (var x = 0u; x <= u32(WIDE); x++) {
            let within = 4u * vec4(0u, down + y * THREADS_DOWN, 0u, across + x * THREADS_ACROSS);
            write_products(corner + within, products[y][x], row_sums[y], column_sums[x]);
        }
    }
}
