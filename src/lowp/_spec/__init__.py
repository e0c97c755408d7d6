"""What is legal and what it means, on any device. NumPy only."""
