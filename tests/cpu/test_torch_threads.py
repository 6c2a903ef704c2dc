from concurrent.futures import ThreadPoolExecutor

import torch

from crosswind_cpu.torch_threads import serial_torch


def test_torch_is_serial_on_this_thread_alone_and_only_for_the_while():
    def threads_elsewhere():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.get_num_threads).result()

    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with serial_torch():
            assert (torch.get_num_threads(), threads_elsewhere()) == (1, 3)
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)
