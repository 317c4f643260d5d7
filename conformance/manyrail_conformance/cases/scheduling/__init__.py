"""The cases for the scheduler and the block pool. All but one run on a fake worker."""
