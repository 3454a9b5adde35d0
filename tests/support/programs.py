"""Random small programs. Each is made twice from one seed, so that the two runs are alike."""

import collections
import contextlib
import random
import threading

import models
import torch
from torch import nn
from torch.nn import functional as F

C, SIDE = 8, 32
Pair = collections.namedtuple("Pair", "first second")
LAYERS = [
    lambda: nn.Conv2d(C, C, 3, padding=1),
    lambda: nn.Conv2d(C, C, 1, bias=False),
    lambda: nn.Conv2d(C, C, 3, padding=2, dilation=2, groups=C, padding_mode="reflect"),
    lambda: nn.Conv2d(C, C, 3, padding="same"),
    lambda: models.unit(C, C),
    lambda: models.unit(C, C, 1),
    lambda: models.unit(C, C, relu=False),
    lambda: nn.Sequential(nn.Conv2d(C, 1, 1), nn.BatchNorm2d(1), nn.Conv2d(1, C, 3, padding=1)),
    lambda: nn.Sequential(models.unit(C, C, stride=2), nn.ConvTranspose2d(C, C, 2, 2)),
    lambda: nn.Sequential(nn.MaxPool2d(2), models.unit(C, C), nn.Upsample(scale_factor=2)),
    lambda: nn.Sequential(nn.AdaptiveAvgPool2d(1), models.unit(C, C), nn.Upsample(SIDE)),
    lambda: nn.Sequential(nn.AvgPool2d(4), nn.Upsample(SIDE, mode="bilinear")),
    lambda: models.unit(C, C)[1],
    lambda: nn.GroupNorm(2, C),
    lambda: nn.LayerNorm(SIDE),
    lambda: nn.PReLU(C),
    lambda: nn.Dropout(0.3),
    models.Activation,
    *(nn.ReLU, nn.ReLU6, nn.SiLU, nn.GELU, nn.Hardswish, nn.Sigmoid, nn.LeakyReLU, nn.Identity),
    lambda: nn.ReLU(inplace=True),
    lambda: nn.Hardtanh(inplace=True),
]
# {a} and {b} are earlier images, and {new} is the next one.
CAPTURED = [
    *["{new} = self.{layer}({a})"] * 14,
    "{new} = {a} + {b}",
    "{new} = 1 - {a} * 0.5",
    "{new} = {a} * torch.sigmoid({b}.mean((2, 3), keepdim=True))",
    "{new} = {a} * self.gain",
    "{new} = self.tokens.permute(0, 3, 1, 2) + {a}",
    "{new} = ({a} * self.gain.unsqueeze(0).unsqueeze(0)).view(-1, C, SIDE, SIDE)",
    "{new} = torch.cat([{a}, {b}], 1)[:, ::2]",
    "{new} = {a}.transpose(2, 3)",
    "{new} = {a}.contiguous()",
    "{new} = {a}.view({a}.size(0), 2, -1, SIDE, SIDE).transpose(1, 2).reshape({a}.shape)",
    "{new} = {a}.permute(0, 2, 3, 1).view(-1, C).view(-1, SIDE, SIDE, C).permute(0, 3, 1, 2)",
    "{new} = self.linear({a}.reshape(-1, 256)).view({a}.shape)",
    "{new} = self.addmm({a}.reshape(-1, 4, 256)).view({a}.shape)",
    "{new} = self.{layer}({a}) if self.flag else {b}",
    "{new} = {a} if {a}.shape[0] == 2 else {b}.tanh()",
    "{new} = {a}.clone(); {new} += {b}",
    "{new} = self.{layer}({a}); {new} += {b}; {new}.relu_()",
    "{new} = {a}; {a}.mul_(0.5)",
    "{new} = self.unit({a}) + {b}",
    "{new} = self.unit({a}); {new} += {b}",
    "{new} = self.unit({b}); {new} += self.unit({a}); {new} = {new}.relu()",
]
UNSEEN = [
    "{new} = {a}; {b}.view(-1)[::3] = 0",
    "{new} = {a}; self.kept.append({a})",
    "{new} = {a} + torch.randn_like({a})",
    "{new} = torch.from_numpy({a}.detach().numpy()) + {b}",
    "{new} = {a} if {b}.flatten()[0] > 1e30 else -{a}",
]


def block(choose, depth):
    parts, lines, names = {}, [], ["x"]
    for number in range(choose(range(2, 7))):
        layer = f"layer{number}"
        nested = depth and choose([0, 0, 1])
        parts[layer] = block(choose, depth - 1) if nested else choose(LAYERS[:7] + LAYERS)()
        line = choose(UNSEEN if choose(range(14)) == 0 else CAPTURED)
        a, b = choose([names[-1]] * 3 + names), choose(names)
        names.append(f"y{number}")
        lines.append(line.format(new=names[-1], a=a, b=b, layer=layer))
    result = f"{choose(['', 'Pair'])}({names[-1]}, {choose(names)})" if depth else names[-1]
    source = "\n    ".join(["def forward(self, x):", *lines, f"return {result}"])
    space = {"torch": torch, "F": F, "C": C, "SIDE": SIDE, "Pair": Pair}
    exec(source, space)
    module = type("Block", (nn.Module,), {"forward": space["forward"], "source": source})()
    module.flag, module.kept = True, []
    module.gain = nn.Parameter(torch.rand(C, 1, 1) + 0.5)
    module.register_buffer("tokens", torch.randn(1, SIDE, SIDE, C))
    parts.update({"unit": models.unit(C, C, relu=False)} if "self.unit" in source else {})
    for name, make in (("linear", nn.Linear), ("addmm", models.AddmmLayer)):
        parts.update({name: make(256, 256)} if f"self.{name}" in source else {})
    for name, part in parts.items():
        module.add_module(name, part)
    return module


def image(choose):
    x = torch.randn(choose([2, 2, 3]), C, SIDE, SIDE)
    kind = choose(["random"] * 8 + ["zeros", "flat", "bad", "bad", "last", "strided", "expanded"])
    if kind == "bad":
        x[0, choose(range(C)), choose([0, 9]), 5] = choose([torch.nan, torch.inf, -torch.inf])
    return {
        "zeros": lambda: x * 0,
        "flat": lambda: 0.98 + x / 255,
        "last": lambda: x.contiguous(memory_format=torch.channels_last),
        "strided": lambda: x.repeat_interleave(2, 3)[..., ::2],
        "expanded": lambda: x[:1].expand_as(x),
    }.get(kind, lambda: x)()


class Program:
    def __init__(self, seed, frozen, dtype=torch.float32):
        torch.manual_seed(seed)
        self._choose, self._frozen, self._dtype = random.Random(seed).choice, frozen, dtype
        self.model, self._seen = block(self._choose, 1).eval().to(dtype), []

    def act(self):
        """Changes something, calls the model, and gives all that the program could look at."""
        self._choose([self._nothing] * 6 + [self._update, self._hook, self._rebuild])()
        x = image(self._choose).to(self._dtype)
        call = self._choose([self._infer] * 7 + [self._in_threads, self._train])
        try:
            results = call(x)
        except RuntimeError as error:
            results = [str(error)[:30]]
        kept = [t for part in self.model.modules() for t in getattr(part, "kept", ())]
        seen, self._seen[:] = self._seen[:], []
        return [*results, x, *seen, *kept[-2:]]

    def _infer(self, x):
        with self._choose([torch.no_grad, torch.inference_mode])():
            first, second = self._choose([self.model, self.model.forward])(x)
        shared = first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
        return [first, second, first is second, shared]

    def _in_threads(self, x):
        parts = list(self.model.modules())
        sources = "".join(getattr(part, "source", "") for part in parts)
        hooked = any(part._forward_hooks for part in parts)
        # With any of these, plain torch's results depend on the order of the threads.
        if hooked or "randn" in sources or "kept" in sources:
            return self._infer(x)
        results = [["failed"]] * 3

        def serve(index):
            with contextlib.suppress(RuntimeError), torch.no_grad():
                results[index] = self.model(x.clone() + index)

        threads = [threading.Thread(target=serve, args=(index,)) for index in range(3)]
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))
        return [value for result in results for value in result]

    def _train(self, x):
        try:
            # Without the input's gradient, torch's own backward pass can crash on these programs.
            result = self.model.train()((x := x.detach().requires_grad_()).clone())[0]
        finally:
            self.model.eval()
        weights = [x, *self.model.parameters()]
        found = torch.autograd.grad(result.square().mean(), weights, allow_unused=True)
        return [result, torch.cat([g.flatten() for g in found if g is not None])]

    def _nothing(self):
        pass

    def _update(self):
        tensors = [
            t for t in self.model.state_dict(keep_vars=True).values() if t.is_floating_point()
        ]
        tensor, how = self._choose(tensors), self._choose(["scale", "scale", "data", "nan"])
        with torch.no_grad():
            if how == "nan":
                tensor.view(-1)[0] = torch.nan
            else:
                (tensor.data if how == "data" and not self._frozen else tensor).mul_(1.5)

    def _hook(self):
        def hook(module, inputs, output):
            self._seen.append(output if isinstance(output, torch.Tensor) else output[0])

        self._choose(list(self.model.modules())).register_forward_hook(hook)

    def _rebuild(self):
        part = self._choose([m for m in self.model.modules() if hasattr(m, "flag")])
        part.flag, part.layer0 = not part.flag, self._choose(LAYERS)().eval().to(self._dtype)
