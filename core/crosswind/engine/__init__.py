"""The step loop, the scheduler and the block manager. They hold integers, and know no device.

Read `engine.py`, `request.py`, `scheduler.py` and `block_manager.py`. That is all that a plain request meets.
"""
