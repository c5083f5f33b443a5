"""Prints a language model's perplexity with each weight format: `python perplexity.py MODEL [TEXT_FILE]`.

Without a file, the text is the part of the language reference that comes with Python.
"""

import argparse
import copy
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tilewright as tw

WINDOWS, WINDOW = 16, 1024

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("text_file", type=Path, nargs="?")
arguments = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
text = arguments.text_file.read_text() if arguments.text_file else "\n".join(topics.values())
tokens = AutoTokenizer.from_pretrained(arguments.model)(text, return_tensors="pt").input_ids.to(device)
windows = tokens.unfold(1, WINDOW, WINDOW)[0, :WINDOWS, None]
stock = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).to(device)

for format, size in [
    (None, None),
    ("int8", None),
    ("int4", 32),
    ("int4", 64),
    ("int4", 128),
    ("mxfp4", None),
]:
    model = tw.quantize_model(copy.deepcopy(stock), format, group_size=size) if format else stock
    layers = sum(isinstance(x, tw.QuantizedLinear) for x in model.modules())
    with torch.no_grad():
        loss = torch.stack([model(x, labels=x).loss for x in windows]).mean()
    print(
        f"{format or 'unquantised':12}{size or '':4}{layers:4} quantised layers, perplexity {loss.exp():.2f}"
    )
