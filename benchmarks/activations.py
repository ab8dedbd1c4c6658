"""Real activations: a small language model's hidden states, on Python's own manual.

The first call downloads the model from Hugging Face. The result is kept in that hub's cache.
"""

import functools
import importlib
from pydoc_data.topics import topics

import numpy as np

MODEL = "distilbert/distilgpt2"
_SEQUENCES, _LENGTH = 160, 128


@functools.cache
def load_layers():
    """(7, tokens, 768): the embeddings, and the output of each block."""
    directory = importlib.import_module("huggingface_hub").cached_assets_path("jaxols")
    path = directory / f"{MODEL.replace('/', '-')}-7x{_SEQUENCES}x{_LENGTH}.npy"
    if not path.exists():
        torch, transformers = map(importlib.import_module, ("torch", "transformers"))
        text = " ".join(" ".join(topics.values()).split())
        tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids
        batches = torch.tensor(tokens[: _SEQUENCES * _LENGTH]).reshape(-1, 8, _LENGTH)
        model = transformers.AutoModel.from_pretrained(MODEL)
        with torch.no_grad():
            each = [torch.stack(model(b, output_hidden_states=True).hidden_states) for b in batches]
        np.save(path, torch.cat(each, 1).flatten(1, 2))
    return np.load(path, mmap_mode="r")


def activations(rng, n, p):
    """A kind of data, as in `tests/data_generators.py`. Rows repeat once the tokens run out."""
    states = load_layers()[-1]
    return np.resize(states[:, np.sort(rng.permutation(states.shape[1])[:p])], (n, p)).astype(float)
