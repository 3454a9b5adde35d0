"""The textbook costs, against torch's counter."""

from cpudoctor.roofline import costs


def test_flops_agree_with_torchs_counter(torch):
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        torch.ones(2, 5) @ torch.ones(5, 3)
        out = torch.conv2d(torch.ones(1, 4, 8, 8), torch.ones(6, 4, 3, 3))
    ours = costs.matmul(2, 3, 5, 4).flops + costs.convolution(256, 216, out.numel(), 36, 4).flops
    assert counter.get_total_flops() == ours
