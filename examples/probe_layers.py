"""Probe every layer of a language model from one stream, and plot the held-out score by layer.

    pip install ".[probe]"
    python examples/probe_layers.py [MODEL]

MODEL is a name on Hugging Face, by default distilgpt2. "tiny" is a small random network,
and needs no download.
"""

import importlib
import sys
from pydoc_data.topics import topics

import matplotlib.pyplot as plt
import numpy as np

import jaxols

TEXT = " ".join(" ".join(topics.values()).split())  # Python's own manual.
LENGTH, BATCH, TRAIN, TEST = 128, 8, 12, 4  # Tokens in a sequence, sequences in a batch, batches.
TARGETS = "length of this token", "length of the next token", "next token starts a word"


def pretrained(name):
    """The tokens, their texts, and a function that gives (layers, batch, time, features)."""
    torch, transformers = map(importlib.import_module, ("torch", "transformers"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModel.from_pretrained(name)
    tokens = tokenizer(TEXT, verbose=False).input_ids[: (TRAIN + TEST) * BATCH * LENGTH + 1]

    @torch.no_grad()
    def activations(batch):
        return np.stack(model(torch.tensor(batch), output_hidden_states=True).hidden_states)

    return np.array(tokens), [tokenizer.decode([token]) for token in tokens], activations


def tiny():
    rng, words = np.random.default_rng(0), [f" {word}" for word in TEXT.split()]
    pieces = [word[i : i + 5] for word in words for i in range(0, len(word), 5)]
    letters = np.array([np.frombuffer(a.encode()[:5].ljust(5, b"\0"), np.uint8) for a in pieces])
    embedding, blocks = rng.normal(size=(256, 24)), rng.normal(size=(2, 24, 24)) / 5

    def activations(batch):
        layers = [embedding[letters[batch]].mean(-2)]
        for block in blocks:
            layers.append(np.tanh((layers[-1] + np.roll(layers[-1], 1, 1)) @ block))
        return np.float32(layers)

    return np.arange(len(pieces)), pieces, activations


name = sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2"
tokens, texts, activations = tiny() if name == "tiny" else pretrained(name)
lengths = np.float32([len(text.strip()) for text in texts])
targets = np.column_stack([lengths[:-1], lengths[1:], [text[0] == " " for text in texts[1:]]])


def chunks(first, count):
    """Only one batch of activations exists at a time."""
    for start in range(first * BATCH * LENGTH, (first + count) * BATCH * LENGTH, BATCH * LENGTH):
        rows = slice(start, start + BATCH * LENGTH)
        layers = activations(tokens[rows].reshape(BATCH, LENGTH))
        yield layers.reshape(len(layers), -1, layers.shape[-1]), targets[rows]


train = jaxols.Moments.of_stream(chunks(0, TRAIN), progress=True)
test = jaxols.Moments.of_stream(chunks(TRAIN, TEST), progress=True)

# Generalised cross-validation chooses each ridge, so that the test rows only score.
path = train.ridge_path(np.geomspace(1e-1, 1e6, 15), standardize=True)
scores = np.asarray(path.best(per_target=True).score(test))

for target, by_layer in zip(TARGETS, scores.T, strict=True):
    print(f"{target:<26}", *(f"{score:5.2f}" for score in by_layer))
    plt.plot(by_layer, "o-", label=target)
plt.gca().set(xlabel="layer", ylabel="held-out R²", title=name)
plt.legend()
plt.savefig("probe_layers.png")

assert scores[0, 0] > 0.5 > scores[0, 1]
