"""The measuring behind `lowp bench` and `lowp demo`."""
