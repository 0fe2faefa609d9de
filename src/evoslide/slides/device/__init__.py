"""The reading stages that run on a GPU: decoding, cropping, resizing and quality checks. They import torch."""
