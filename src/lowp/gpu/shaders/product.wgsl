// What the product kernels share. Whatever lies outside the block loads as zero.

@group(0) @binding(1) var<storage, read> a: array<Stored>;
@group(0) @binding(2) var<storage, read> b: array<Stored>;

// Four rows of four sums. Indexed only by constants in the inner loops, so that it stays in registers.
alias Products = array<Sums, 4>;

fn load_a(at: vec4<u32>) -> Quad {
    if at.y >= block.rows || at.z >= block.depth {
        return Quad();
    }
    let first = index(block.a, at);
    let low = decode_a(a[first / 4u]);
    if ALIGNED {
        return low;
    }
    let count = min(4u, block.depth - at.z);
    return splice(low, decode_a(a[(first + count - 1u) / 4u]), first % 4u, count);
}

fn add_products(sums: Products, rows: Square, weights: Square) -> Products {
    return Products(
        multiply_add(sums[0], rows[0], weights),
        multiply_add(sums[1], rows[1], weights),
        multiply_add(sums[2], rows[2], weights),
        multiply_add(sums[3], rows[3], weights),
    );
}

fn write_products(corner: vec4<u32>, products: Products, row_sums: Sums, column_sums: Sums) {
    var sums = products;
    for (var row = 0u; row < 4u && corner.y + row < block.rows; row++) {
        for (var column = 0u; column < 4u && corner.w + column < block.columns; column++) {
            let at = corner + vec4(0u, row, 0u, column);
            let total = centre(at, sums[row][column], row_sums[row], column_sums[column]);
            if PARTIAL {
                add_partial(index(block.out, at), total);
            } else {
                write_result(at, total);
            }
        }
    }
}
