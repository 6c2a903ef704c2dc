"""The step loop, the scheduler and the block manager. They hold integers, and know no device."""
