"""The benchmark behind `--perf`: each op at real shapes, against the device's roofline."""
