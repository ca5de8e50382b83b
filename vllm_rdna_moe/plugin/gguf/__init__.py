"""GGUF files in vLLM.

arguments.py      swaps the name that the user gave for a folder that holds an ordinary config and tokenizer
quant_config.py   gives our methods to the layers of a model whose config names ours
file.py           finds a layer's tensors in the header, and the layer claims them
dense.py          packs a card's share of its claim, straight from the mapped file
experts.py        does the same for a layer of experts
loading.py        opens the file, and hands the model whatever no layer has claimed
"""
