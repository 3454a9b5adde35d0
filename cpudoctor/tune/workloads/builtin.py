"""What `tune` runs when it is given no command. Usage: python builtin.py general|lm|vision

lm trains a small transformer and decodes with it; vision trains the last layer of a CNN.
"""

import importlib
import sys
from typing import Any

torch: Any = importlib.import_module("torch")
nn = torch.nn
_WIDTH, _WORDS, _CLASSES = 384, 16384, 100


def language_model() -> Any:
    layer = nn.TransformerEncoderLayer(_WIDTH, 6, 4 * _WIDTH, 0.0, "gelu", batch_first=True)
    body = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)
    return nn.Sequential(nn.Embedding(_WORDS, _WIDTH), body, nn.Linear(_WIDTH, _WORDS))


def backbone() -> Any:
    layers, channels = [], 3
    for width, stride in ((32, 2), (64, 2), (64, 1), (128, 2), (128, 1), (256, 2), (256, 1)):
        convolution = nn.Conv2d(channels, width, 3, stride, 1, bias=False)
        layers += [convolution, nn.BatchNorm2d(width), nn.ReLU()]
        channels = width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()


def main(workload: str) -> None:
    torch.manual_seed(0)
    features, head = backbone(), nn.Linear(256, _CLASSES)
    language = None if workload == "vision" else language_model()
    optimizer = torch.optim.AdamW(
        [*head.parameters(), *(language.parameters() if language else ())]
    )
    for _ in range(10_000):
        loss = 0
        if language:
            tokens = torch.randint(_WORDS, (2, 64))
            loss += nn.functional.cross_entropy(language(tokens).flatten(0, 1), tokens.flatten())
            with torch.no_grad():
                for token in tokens[0, :8]:
                    language(token.view(1, 1))
        if workload != "lm":
            with torch.no_grad():
                found = features(torch.randn(8, 3, 192, 192))
            loss += nn.functional.cross_entropy(head(found), torch.randint(_CLASSES, (8,)))
        optimizer.zero_grad()
        loss.backward()  # type: ignore[attr-defined]
        optimizer.step()


if __name__ == "__main__":
    main(sys.argv[1])
