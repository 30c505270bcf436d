"""Analytics on packet vectors. Each module runs as `python -m trumpet.applications.NAME`."""
