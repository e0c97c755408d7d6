"""Integer matrix products. Convolution and `Dense` are the same product with other readers of A.

`arrays` picks a way to multiply, `plan` cuts the work into blocks, and `lower` fills in the job that `driver` runs.
Rows of A come through a reader (`readers`, `floats`, `patches`), and B is packed by `weights`. The multiplying is in
`panel`, or in `interleaved` on AMX, `stream` for a few rows, and `small` for a batch of tiny matrices.
"""
