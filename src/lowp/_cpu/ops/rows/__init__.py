"""A *row kernel*: any elementwise expression, with reductions along one axis, as one dispatch."""
