"""The step loop, the scheduler and the block manager. They work on integers, and know nothing about devices.

Start with `engine.py`, `request.py`, `scheduler.py` and `block_manager.py`. A plain request needs nothing else.
"""
